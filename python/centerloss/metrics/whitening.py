"""The linear map that makes the scatter within classes round."""

from typing import NamedTuple

import numpy as np

from centerloss.errors import Error
from centerloss.metrics.arrays import Floats, Labels, blocks
from centerloss.metrics.centers import class_means


class Whitening(NamedTuple):
    """It maps a feature x to `matrix @ (x - mean)`."""

    mean: Floats
    matrix: Floats
    shrinkage: float  # From 0, for the covariance as measured, to 1, for a sphere.

    def __call__(self, features: Floats) -> Floats:
        mapped = np.empty(features.shape, np.float32)
        for part in blocks(len(features)):
            mapped[part] = (features[part] - self.mean) @ self.matrix.T
        return mapped


def whitening(features: Floats, labels: Labels) -> Whitening:
    """S^(-1/2), where S is the covariance within classes, shrunk toward a sphere by
    the rule of Ledoit and Wolf (2004). Classes of one row only count for the mean."""
    sizes, width = np.bincount(labels), features.shape[1]
    means = class_means(features, labels, len(sizes))
    rows = np.flatnonzero(sizes[labels] > 1)
    covariance, fourth_moment = np.zeros((width, width)), 0.0
    for part in blocks(len(rows)):
        residuals = features[rows[part]] - means[labels[rows[part]]].astype(np.float64)
        covariance += residuals.T @ residuals / len(rows)
        fourth_moment += np.square(np.vecdot(residuals, residuals)).sum() / len(rows)
    variances, axes = np.linalg.eigh(covariance)
    if not (sphere := variances.mean()):
        raise Error("whitening takes a class with two features that differ")
    noise = (fourth_moment - np.square(variances).sum()) / len(rows)
    spread = np.square(variances - sphere).sum()
    # Never quite 0, or an axis along which no class varies would get infinite weight.
    shrinkage = float(np.clip(noise / spread, 1e-6, 1)) if spread else 1.0
    variances = (1 - shrinkage) * variances + shrinkage * sphere
    matrix = axes / np.sqrt(variances) @ axes.T
    mean = sizes @ means / len(labels)
    return Whitening(mean.astype(np.float32), matrix.astype(np.float32), shrinkage)
