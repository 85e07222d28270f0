"""The rule in float64 NumPy, written from the paper and sharing no code."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Result:
    loss: float
    pull: float
    gradient: np.ndarray


class Reference:
    def __init__(
        self,
        centers,
        alpha=0.5,
        loss_weight=1.0,
        margin=0.0,
        axis=1,
        ignore_label=None,
        normalization="VALID",
        init="FILLER",
        distance="L2",
    ):
        self.centers = np.array(centers, dtype=np.float64)
        self.alpha = alpha
        self.loss_weight = loss_weight
        self.margin = margin
        self.axis = axis
        self.ignore_label = ignore_label
        self.normalization = normalization
        self.first_batch = init == "FIRST_BATCH"
        self.distance = distance
        self.seen = {}

    def waiting(self, label):
        return self.first_batch and not self.centers[label].any()

    def pull(self, x, center):
        if self.distance != "COSINE":
            distance = np.linalg.norm(x - center)
            return 1 - self.margin / max(distance, self.margin) if self.margin else 1
        if not center.any():
            return 1
        low, high = 0.0, 1.0  # Bisect for where the way to the center has the cosine.
        for _ in range(50):
            middle = (low + high) / 2
            point = x + middle * (center - x)
            lengths = np.linalg.norm(point) * np.linalg.norm(center)
            reached = point @ center >= self.margin * lengths
            low, high = (low, middle) if reached else (middle, high)
        return low

    def batch(self, features, labels, weights=None):
        """Loss and gradient of one batch, whose rows join the coming step."""
        features = np.asarray(features, dtype=np.float64)
        labels = np.ravel(labels)
        weights = np.ones(len(labels)) if weights is None else np.ravel(weights)
        outer = int(np.prod(features.shape[: self.axis]))
        cube = features.reshape(outer, self.centers.shape[1], -1)
        residuals = np.zeros_like(cube)
        loss = pull = valid = 0
        for label, w, (n, place) in zip(
            labels, weights.tolist(), np.ndindex(outer, cube.shape[2]), strict=True
        ):
            if label == self.ignore_label:
                continue
            valid += 1
            x, label = cube[n, :, place], int(label)
            if self.waiting(label):
                self.seen.setdefault(label, []).append((w, w * x))
                continue
            difference = x - self.centers[label]
            p = self.pull(x, self.centers[label])
            pull += p
            if self.distance == "L1":
                residuals[n, :, place] = w * np.sign(difference)
                loss += w * abs(difference).sum()
            else:
                residuals[n, :, place] = w * p * difference
                loss += w * np.square(p * difference).sum() / 2
            self.seen.setdefault(label, []).append((w, residuals[n, :, place]))
        z = {"VALID": valid, "FULL": len(labels), "BATCH_SIZE": outer, "NONE": 1}
        z = max(1, z[self.normalization])
        gradient = self.loss_weight * residuals.reshape(features.shape) / z
        return Result(loss / z, pull, gradient)

    def commit(self):
        for label, rows in self.seen.items():
            count, total = map(sum, zip(*rows, strict=True))
            if not (self.alpha and self.waiting(label)):
                self.centers[label] += self.alpha * total / (1 + count)
            elif count:
                self.centers[label] = total / count
        self.seen = {}

    def step(self, features, labels):
        result = self.batch(features, labels)
        self.commit()
        return result
