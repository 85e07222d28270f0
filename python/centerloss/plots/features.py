"""Features and their centers, in a plane."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np

from centerloss.metrics.arrays import Floats, Labels
from centerloss.plots.figure import literal, new_figure

MAX_CLASSES = 10  # As many as colours can tell apart.


@dataclass(frozen=True)
class Cloud:
    """Some features of a few classes. Label i is `classes[i]`, with center i."""

    classes: list[str]
    features: Floats
    labels: Labels
    centers: Floats


def draw_features(
    path: Path, clouds: Mapping[str, Cloud], also: tuple[str, ...] = ()
) -> None:
    """One panel for each titled cloud. Wide features are projected by PCA."""
    columns = len(clouds) if len(clouds) <= 3 else 2 if len(clouds) == 4 else 3
    rows = -(-len(clouds) // columns)
    names = [literal(name) for name in next(iter(clouds.values())).classes]
    key_width = 0.8 + 0.08 * max(map(len, names))
    width, height = 5 * columns + key_width, 5 * rows + 0.2
    with new_figure(path, width, height, names, also=also) as figure:
        for index, (title, cloud) in enumerate(clouds.items(), 1):
            axes = figure.add_subplot(rows, columns, index, title=title)
            points, centers = _in_plane(cloud)
            size = float(np.clip(8000 / len(points), 2, 24))
            palette = matplotlib.colormaps["tab10"]
            colours = palette(cloud.labels)
            axes.scatter(
                points[:, 0], points[:, 1], size, colours, alpha=0.75, linewidths=0
            )
            colours = palette(np.flatnonzero(cloud.centers.any(axis=1)))
            axes.scatter(
                centers[:, 0], centers[:, 1], 110, colours, marker="X", edgecolors="k"
            )
            axes.set_aspect("equal", "datalim")
            if (values := cloud.features.shape[1]) > 2:
                axes.set_xlabel(f"first two principal components of {values}")
        keys = [
            axes.plot([], [], "o", color=f"C{label}")[0] for label in range(len(names))
        ]
        keys += axes.plot([], [], "X", color="w", markeredgecolor="k", markersize=9)
        figure.legend(
            keys, [*names, "center"], loc="outside right center", frameon=False
        )


def _in_plane(cloud: Cloud) -> tuple[Floats, Floats]:
    features, centers = cloud.features, cloud.centers[cloud.centers.any(axis=1)]
    both = np.concatenate([features, centers])
    if both.shape[1] > 2:
        both = both - features.mean(axis=0)
        # Two axes are all that is wanted, so power iteration does for a full SVD.
        rows = both[: len(features)]
        axes = np.random.default_rng(0).normal(size=(both.shape[1], 8)).astype("f4")
        for _ in range(10):
            axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
        both = both @ axes @ np.linalg.svd(rows @ axes, full_matrices=False)[2][:2].T
    both = np.pad(both, ((0, 0), (0, 2 - both.shape[1])))
    return both[: len(features)], both[len(features) :]
