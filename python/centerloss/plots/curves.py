"""The curves of a training run, and a comparison's figures against what it varied."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from centerloss.plots.figure import new_figure


def draw_curves(
    path: Path, history: Mapping[str, list[list[float]]], losses: Mapping[str, str]
) -> None:
    """Each series of [step, value] in a panel. `losses` gives theirs a title."""
    series = {name: np.array(rows) for name, rows in history.items() if rows}
    with new_figure(path, 4 * len(series), 3.4) as figure:
        for index, (name, rows) in enumerate(series.items(), 1):
            axes = figure.add_subplot(1, len(series), index, xlabel="step")
            axes.plot(*rows.T, marker="." if len(rows) < 50 else "", linewidth=1)
            axes.grid(alpha=0.3)
            if name in losses:
                axes.set_title(f"{losses[name]} loss, before its weight")
                if rows[:, 1].max() > 0:
                    axes.set_yscale("log", nonpositive="mask")
            else:
                part, _, metric = name.rpartition("_")
                axes.set_title(f"{metric.capitalize()} on a sample of {part or 'test'}")


def draw_sweep(
    path: Path,
    rows: Sequence[str] | Sequence[float],
    panels: Mapping[str, Sequence[Sequence[float]]],
) -> None:
    """A panel for each figure, which has the values of every seed for each row.

    Rows that are numbers are lambdas, and lie along the x axis. Titles lie down the
    y axis, where there is room for them.
    """
    titled, places = isinstance(rows[0], str), np.arange(len(rows))
    margin = 0.075 * max(len(str(row)) for row in rows) if titled else 0
    size = margin + 3.4 * len(panels), 1.2 + 0.35 * len(rows) if titled else 3.2
    with new_figure(path, *size, also=(".pdf",)) as figure:
        grid = figure.subplots(1, len(panels), sharey=titled, squeeze=False)[0]
        for axes, (name, values) in zip(grid, panels.items(), strict=True):
            means = [np.mean(seeds) if seeds else np.nan for seeds in values]
            spread = [np.std(s, ddof=1) if len(s) > 1 else np.nan for s in values]
            if titled:
                axes.errorbar(means, places, xerr=spread, fmt="o", capsize=3)
                axes.set_yticks(places, rows)
                axes.set(xlabel=name, ylim=(len(rows) - 0.5, -0.5))
            else:
                axes.errorbar(places, means, yerr=spread, fmt="o-", capsize=3)
                axes.set_xticks(places, [f"{row:g}" for row in rows])
                axes.set(xlabel="λ", ylabel=name, xlim=(-0.5, len(rows) - 0.5))
            axes.grid(alpha=0.3)
        if (seeds := max(map(len, next(iter(panels.values()))))) > 1:
            title = f"Mean and standard deviation of {seeds} seeds"
            figure.suptitle(title, fontsize="medium")
