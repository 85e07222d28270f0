"""The curves of a training run."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from centerloss.plots.figure import new_figure


def draw_curves(path: Path, history: Mapping[str, list[list[float]]]) -> None:
    """Each series of [step, value] in a panel of its own."""
    series = {name: np.array(rows) for name, rows in history.items() if rows}
    titles = {
        "softmax_loss": "Softmax loss",
        "center_loss": "Center loss, before lambda",
        "accuracy": "Accuracy on a sample of the test set",
    }
    with new_figure(path, 4 * len(series), 3.4) as figure:
        for index, (name, rows) in enumerate(series.items(), 1):
            axes = figure.add_subplot(1, len(series), index, xlabel="step")
            axes.plot(*rows.T, marker="." if len(rows) < 50 else "", linewidth=1)
            axes.set_title(titles[name])
            axes.grid(alpha=0.3)
            if name != "accuracy" and rows[:, 1].max() > 0:
                axes.set_yscale("log", nonpositive="mask")
