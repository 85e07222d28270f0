"""The ROC, the similarities of pairs, the CMC curve and the confused classes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.metrics.arrays import SIMILARITY
from centerloss.plots.figure import literal, new_figure


def draw_roc(
    path: Path,
    curves: Mapping[str, Mapping[str, Sequence[float]]],
    also: Iterable[str] = (),
) -> None:
    with new_figure(path, 5.5, 4.2, also=also) as figure:
        axes = figure.add_subplot(xscale="log", ylim=(0, 1.01), title="ROC")
        for title, curve in curves.items():
            far, tar = np.array(curve["far"]), np.array(curve["tar"])
            axes.plot(far[far > 0], tar[far > 0], label=title)
        axes.set(xlabel="false accept rate", ylabel="true accept rate")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")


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
