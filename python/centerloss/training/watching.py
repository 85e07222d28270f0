"""What a run shows while it trains: its curves, and its best model so far."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.data.dataset import Dataset
from centerloss.errors import Error
from centerloss.evaluation.scoring import Scorer
from centerloss.evaluation.summary import figures
from centerloss.files import read_json, write_json
from centerloss.inference.model import Model
from centerloss.nets import loading
from centerloss.report import log
from centerloss.run import Run

_HISTORY, _CURVES, _EVENTS = "history.json", "curves.png", "tensorboard"
_WATCHED = ".watched.caffemodel"
_FEWEST_IMAGES, _MOST_IMAGES, _MOST_SCORES = 500, 10_000, 500_000_000


def event_writer() -> Callable[..., Any]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise Error(
            '--tensorboard needs tensorboardX: pip install ".[tensorboard]"'
        ) from None
    writer: Callable[..., Any] = SummaryWriter
    return writer


class History:
    """A run's series of [step, value], from the start up to `step`."""

    def __init__(self, run: Run, step: int, events: Callable[..., Any] | None) -> None:
        self._run, self._writer = run, None
        run.folder.claim(_HISTORY, _CURVES)
        path = run.path / _HISTORY
        self._series: dict[str, list[list[float]]] = {
            name: [row for row in rows if row[0] <= step]
            for name, rows in (read_json(path) if path.exists() else {}).items()
        }
        if events:
            folder = run.path / _EVENTS
            before = set(folder.glob("events.*"))
            self._writer = events(str(folder), purge_step=step + 1, flush_secs=10)
            run.folder.record(*set(folder.glob("events.*")) - before)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *raised: object) -> None:
        if self._writer:
            self._writer.close()

    def __getitem__(self, name: str) -> list[list[float]]:
        return self._series.get(name, [])

    def add(self, name: str, step: int, value: float) -> None:
        self._series.setdefault(name, []).append([step, float(value)])
        if self._writer:
            self._writer.add_scalar(name, value, step)

    def latest(self) -> str:
        return ", ".join(
            f"{name.removesuffix('_loss')} {rows[-1][1]:.3g}"
            for name, rows in self._series.items()
            if rows
        )

    def save(self) -> None:
        from centerloss.plots.curves import draw_curves

        write_json(self._run.path / _HISTORY, self._series)
        if any(self._series.values()):
            losses = {o.top: o.title for o in self._run.own_recipe.objectives}
            draw_curves(self._run.path / _CURVES, self._series, losses)


class Watch:
    """A fixed sample of a held-out set, scored as `evaluate` would score it."""

    def __init__(self, run: Run, part: str, data: Dataset) -> None:
        self._part, self._digest = part, data.digest
        recipe, seen = run.own_recipe, run.seen()
        # Ten checks of this many take about a fifteenth of the run's time.
        size = min(recipe.steps * recipe.batch_size // 50, _MOST_IMAGES)
        size = max(min(size, _MOST_SCORES // len(run.classes)), _FEWEST_IMAGES)
        self._size: int = self._best(run).get("images", size)
        source = data.source()
        usable, self._same_names = source.labels >= 0, True
        if seen:
            usable &= ~seen.holds(data.hashes)
            self._same_names = not seen.unrelated(source, run.format)
        rows = np.random.default_rng(0).permutation(np.flatnonzero(usable))
        known = (source.labels_in(run.classes)[rows] >= 0) & self._same_names
        if known.sum() > len(rows) / 2:
            rows = rows[known]
        else:
            rows = _whole_classes(rows[~known], source.labels, self._size)
        self.sample = source.select(np.sort(rows[: self._size]))
        if not len(self.sample):
            log.warning(
                "%s gets no curve: its images were trained on, or are too few to pair",
                data.path,
            )
        elif part == "val":
            run.folder.claim(run.best_model.name)

    def check(self, run: Run, solver: Any, history: History, gpu: bool) -> Run:
        """Add a point to the curve. On val, keep the weights if they are the best."""
        run.folder.claim(_WATCHED)
        weights = run.path / _WATCHED
        try:
            loading.save_weights(solver.net, weights)
            model = Model(run.path, weights=weights, gpu=gpu)
            scores = Scorer(model, (), self._same_names).classes(self.sample)
            metric, value = next(iter(figures(*scores.metrics.popitem()).items()))
            value = value or 0.0
            name = metric if self._part == "test" else f"{self._part}_{metric}"
            history.add(name, solver.iter, value)
            # Of equals the later is kept, since it has trained longer.
            if self._part == "val" and value >= self._best(run).get("value", 0):
                weights.replace(run.best_model)
                best = {"step": solver.iter, "metric": metric, "value": value}
                sample = {"data": self._digest, "images": self._size}
                run = replace(run, best=best | sample)
                run.save()
        finally:
            weights.unlink(missing_ok=True)
        return run

    def _best(self, run: Run) -> dict[str, Any]:
        """The best so far, if it was found on this set."""
        return run.best if run.best and run.best["data"] == self._digest else {}


def _whole_classes(
    rows: NDArray[np.int64], labels: NDArray[np.int32], size: int
) -> NDArray[np.int64]:
    """`rows` grouped by class in a random order, so that each image has its matches."""
    classes, which, counts = np.unique(
        labels[rows], return_inverse=True, return_counts=True
    )
    if len(classes) < 2 or counts.max() < 2:
        return rows[:0]
    # Classes of one image come last: they can only be wrong answers.
    turn = np.random.default_rng(0).permutation(len(classes))
    turn += len(classes) * (counts < 2)
    order = np.argsort(turn[which], kind="stable")
    turns = turn[which][order]
    place = np.arange(len(rows)) - np.searchsorted(turns, turns)
    return rows[order][place < max(size // len(classes), 20)]
