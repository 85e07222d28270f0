"""Softmax loss over a linear classifier, with all of its classes or a sample."""

import math
from dataclasses import dataclass
from typing import Any

from centerloss.objectives.base import (
    CLASSIFIER,
    XAVIER,
    Head,
    Objective,
    Settings,
    Table,
)


@dataclass(frozen=True)
class Softmax(Objective):
    name = "softmax"
    title = "Softmax"
    classifies = True

    def add(self, head: Head) -> None:
        from caffe import layers

        label, sampled = head.label, head.settings.sampled_classes
        if not sampled:
            scores = self.all_scores(head)
        else:
            bottoms, rows = (self.input(head), label), self.rows(head)
            if head.testing:  # No array of the batch by all the classes is made.
                head.net[self.top], head.net.accuracy = layers.Classifier(
                    *bottoms, name=CLASSIFIER, summary=True, ntop=2, **rows
                )
                return
            scores, label = layers.Classifier(
                *bottoms, sampled_classes=sampled, ntop=2, **rows
            )
            head.net[CLASSIFIER], head.net.sampled_label = scores, label
        scores, smoothing = (
            self.with_margin(head, scores, label),
            head.settings.smoothing,
        )
        more = {"softmax_param": {"label_smoothing": smoothing}} if smoothing else {}
        self.add_loss(head, "SoftmaxWithLoss", scores, label, **more)
        if head.accuracy:
            head.add("accuracy", "Accuracy", scores, label)

    def deploy(self, head: Head) -> None:
        head.add("prob", "Softmax", self.all_scores(head))

    def tables(self, settings: Settings, raw: str, feature: str) -> dict[str, Table]:
        bias = None if settings.neck else 1
        return {CLASSIFIER: Table(CLASSIFIER, feature, "dot", bias=bias)}

    def guessing(self, classes: int) -> float:
        return math.log(classes)

    def input(self, head: Head) -> Any:
        return head.feature

    def rows(self, head: Head) -> dict[str, Any]:
        """The classifier's settings. Behind a neck it is the re-ID recipe's."""
        small = {"type": "gaussian", "std": 0.001}
        return {
            "num_output": head.classes,
            "bias_term": not head.settings.neck,
            "weight_filler": small if head.settings.neck else XAVIER,
        }

    def all_scores(self, head: Head) -> Any:
        return head.add(CLASSIFIER, "InnerProduct", self.input(head), **self.rows(head))

    def with_margin(self, head: Head, scores: Any, label: Any) -> Any:
        return scores
