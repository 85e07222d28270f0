"""The forks' heads beside center loss, on classes that were never trained on.

Usage: fork_heads.py DATA [HEAD...], where DATA has converted parts train and test.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from centerloss.data.dataset import Dataset, find_datasets
from centerloss.metrics.retrieval import leave_one_out
from centerloss.metrics.verification import all_pairs
from centerloss.nets.body import build_body
from centerloss.objectives.base import XAVIER
from centerloss.recipe import Recipe

STEPS, BATCH, FAR = 1500, 128, 0.001
TIED = {"name": "center"}


def softmax(net: Any, classes: int) -> None:
    net.scores = L.InnerProduct(
        net.feature,
        num_output=classes,
        bias_term=False,
        weight_filler=XAVIER,
        param=TIED,
    )


def center_loss(net: Any, classes: int, weight: float) -> None:
    softmax(net, classes)
    net.centers = L.CenterLoss(
        net.feature,
        net.label,
        num_output=classes,
        init=P.CenterLoss.FIRST_BATCH,
        loss_weight=weight,
    )


def shared_center_loss(
    net: Any, classes: int, weight: float, one_gamma: bool = False
) -> None:
    softmax(net, classes)
    net.centers = L.SharedCenterLoss(
        net.feature,
        net.label,
        num_output=classes,
        gamma_shared=one_gamma,
        gamma_filler={"value": 1},
        param=[TIED, {"decay_mult": 0}],
        loss_weight=weight,
    )


def sphereface(net: Any, classes: int) -> None:
    net.scores = L.MarginInnerProduct(
        net.feature,
        net.label,
        num_output=classes,
        type=P.MarginInnerProduct.QUADRUPLE,
        weight_filler=XAVIER,
        # The published gamma of 0.12 would not reach lambda_min in this run.
        base=1000,
        gamma=0.5,
        lambda_min=5,
    )


HEADS: dict[str, Callable[[Any, int], None]] = {
    "softmax": softmax,
    "center-0.01": partial(center_loss, weight=0.01),
    "center-0.03": partial(center_loss, weight=0.03),
    "shared-0.01": partial(shared_center_loss, weight=0.01),
    "shared-0.03": partial(shared_center_loss, weight=0.03),
    "one-gamma-0.01": partial(shared_center_loss, weight=0.01, one_gamma=True),
    "sphereface": sphereface,
}


def definition(data: Dataset, train: Dataset, head: str | None = None) -> str:
    """The net that reads `data`, up to the feature or through a head."""
    net = caffe.NetSpec()
    net.data, net.label = L.Batch(
        source=str(data.path),
        batch_size=BATCH,
        mean_value=list(train.mean),
        scale=1 / train.std,
        ntop=2,
    )
    net.feature = L.Input()  # Stands in for the body.
    if head:
        HEADS[head](net, len(train.classes))
        net.loss = L.SoftmaxWithLoss(net.scores, net.label)
    batch, _, *rest = net.to_proto().layer
    body = build_body(Recipe(width=16), train.format)
    return str(caffe_pb2.NetParameter(layer=[batch, *body.layers, *rest]))


def measure(head: str, train: Dataset, test: Dataset) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solver.prototxt")
        path.write_text(f"""base_lr: 0.05 momentum: 0.9 weight_decay: 0.0005
          lr_policy: "cosine" max_iter: {STEPS} random_seed: 1
          net_param {{ {definition(train, train, head)} }}""")
        solver = caffe.get_solver(path)
        path.write_text(definition(test, train))
        embedder = caffe.Net(path, caffe.TEST)
    solver.net.share_memory()
    start = time.process_time()
    solver.step(STEPS)
    seconds = time.process_time() - start
    embedder.share_with(solver.net)
    batches = [embedder.forward()["feature"].copy() for _ in range(0, len(test), BATCH)]
    features = np.concatenate(batches)[: len(test)]
    pairs = all_pairs(features, test.labels)
    rank1 = leave_one_out(features, test.labels).summary()["rank1"]
    tar = pairs.roc.at(FAR)["tar"]
    return f"| {head} | {rank1:.1%} | {tar:.1%} | {seconds:.0f} |"


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(HEADS):
        sys.exit(f"{__doc__}The heads are {', '.join(HEADS)}.")
    caffe.log_to_file(os.devnull)
    parts = find_datasets(Path(sys.argv[1]))
    print(f"| Head | Rank-1 | TAR at FAR {FAR} | CPU seconds |\n|---|---|---|---|")
    for head in sys.argv[2:] or HEADS:
        print(measure(head, parts["train"], parts["test"]), flush=True)


if __name__ == "__main__":
    main()
