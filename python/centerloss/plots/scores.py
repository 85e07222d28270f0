"""The ROC and the confused classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.plots.figure import literal, new_figure


def draw_roc(path: Path, curves: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    with new_figure(path, 5.5, 4.2) as figure:
        axes = figure.add_subplot(xscale="log", ylim=(0, 1.01), title="ROC")
        for title, curve in curves.items():
            far, tar = np.array(curve["far"]), np.array(curve["tar"])
            axes.plot(far[far > 0], tar[far > 0], label=title)
        axes.set(xlabel="false accept rate", ylabel="true accept rate")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")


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
