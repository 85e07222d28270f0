"""The ROC, the similarities of pairs, the CMC curve and the confused classes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.metrics.arrays import SIMILARITY
from centerloss.plots.figure import literal, new_figure


def draw_roc(
    path: Path,
    curves: Mapping[str, Mapping[str, Sequence[float]]],
    also: Iterable[str] = (),
    lowest_far: float | None = None,
) -> None:
    """Rates below `lowest_far` are shaded, as the data does not support them."""
    with new_figure(path, 5.5, 4.2 + 0.22 * len(curves), also=also) as figure:
        axes = figure.add_subplot(xscale="log", title="ROC")
        for title, curve in curves.items():
            far, tar = np.array(curve["far"]), np.array(curve["tar"])
            axes.plot(far[far > 0], tar[far > 0], label=title)
        # Only the rates that occur, with room above, so a good curve is off the frame.
        span = max(1 - axes.dataLim.ymin, 0.01)
        axes.set(xlabel="false accept rate", ylabel="true accept rate")
        axes.set(xlim=axes.get_xlim(), ylim=(1 - 1.05 * span, 1 + 0.05 * span))
        if lowest_far and lowest_far > (left := axes.get_xlim()[0]):
            axes.axvspan(
                left,
                lowest_far,
                color="0.9",
                label="rates that this data cannot support",
            )
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", frameon=False)


def draw_similarities(
    path: Path, histogram: Mapping[str, Sequence[float]], lines: Mapping[str, float]
) -> None:
    """`lines` are the thresholds to mark, by their titles."""
    with new_figure(path, 6, 4.4) as figure:
        axes = figure.add_subplot(xlabel=f"{SIMILARITY} similarity")
        for kind in ("same", "different"):
            shares, edges = histogram[kind], histogram["edges"]
            axes.stairs(shares, edges, fill=True, alpha=0.6, label=f"{kind} class")
        for (title, threshold), style in zip(lines.items(), ("-", ":"), strict=False):
            axes.axvline(threshold, c="k", ls=style, label=f"{title}: {threshold:.3f}")
        axes.set_ylabel("share of such pairs")
        figure.legend(loc="outside upper center", ncols=2, frameon=False)


def draw_cmc(path: Path, cmc: Sequence[float], title: str) -> None:
    with new_figure(path, 5.5, 4.2) as figure:
        axes = figure.add_subplot(title=title, xlabel="rank", xlim=(0, len(cmc) + 1))
        axes.plot(range(1, len(cmc) + 1), cmc, marker=".")
        axes.set_ylabel("share of queries with a match by then")
        axes.grid(alpha=0.3)


def draw_confusions(path: Path, pairs: Sequence[Mapping[str, Any]]) -> None:
    names = [literal(f"{pair['true']} → {pair['predicted']}") for pair in pairs]
    width = 5 + 0.08 * max(map(len, names))
    with new_figure(path, width, 1.2 + 0.3 * len(pairs), names) as figure:
        axes = figure.add_subplot(title="Most confused: true → predicted")
        axes.barh(range(len(pairs)), [pair["count"] for pair in pairs])
        axes.set_yticks(range(len(pairs)), names, fontsize=12)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("images")
        axes.invert_yaxis()


def draw_confusion_matrix(path: Path, matrix: Mapping[str, Mapping[str, int]]) -> None:
    """`matrix` has counts by true, then predicted class. Rows are drawn as shares."""
    classes = list(dict.fromkeys(chain(matrix, *matrix.values())))
    counts = np.array([[row.get(c, 0) for c in classes] for row in matrix.values()])
    shares, names = counts / counts.sum(1, keepdims=True), list(map(literal, classes))
    longest = max(map(len, names))
    side = 2.2 + 0.34 * len(names) + 0.08 * longest
    with new_figure(path, side + 1, side, names) as figure:
        axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts).tolist():
            colour, count = (
                "w" if shares[row, column] > 0.5 else "k",
                counts[row, column],
            )
            axes.text(column, row, count, c=colour, size=7, ha="center", va="center")
        axes.set_xticks(range(len(names)), names, rotation=90 * (longest > 3))
        axes.set_yticks(range(len(matrix)), names[: len(matrix)])
        figure.colorbar(image, label="share of the true class's images", shrink=0.7)
