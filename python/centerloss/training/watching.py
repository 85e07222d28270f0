"""What a run shows while it trains: its curves, and its best model so far."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from centerloss.data.dataset import Dataset
from centerloss.errors import Error
from centerloss.evaluation.scoring import Scorer
from centerloss.evaluation.summary import figures, show
from centerloss.files import read_json, write_json
from centerloss.inference.model import Model
from centerloss.report import log
from centerloss.run import Run

# Given the step, the latest figures and the model. A true result stops the run.
Callback = Callable[[int, dict[str, float], Model], object]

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
            name: [row for row in rows if step and row[0] <= step]
            for name, rows in (read_json(path) if path.exists() else {}).items()
        }
        self._events, self._step = events, step

    def __enter__(self) -> None:
        if self._events:
            folder = self._run.path / _EVENTS
            before, purge = set(folder.glob("events.*")), self._step and self._step + 1
            self._writer = self._events(str(folder), purge_step=purge, flush_secs=10)
            self._run.folder.record(*set(folder.glob("events.*")) - before)

    def __exit__(self, *raised: object) -> None:
        if self._writer:
            self._writer.close()

    def __getitem__(self, name: str) -> list[list[float]]:
        return self._series.get(name, [])

    def add(self, name: str, step: int, value: float) -> None:
        self._series.setdefault(name, []).append([step, float(value)])
        if self._writer:
            self._writer.add_scalar(name, value, step)

    def latest(self) -> dict[str, float]:
        return {name: rows[-1][1] for name, rows in self._series.items() if rows}

    def on_val(self) -> list[float]:
        names = (name for name in self._series if name.startswith("val_"))
        return [value for _, value in self[next(names, "")]]

    def save(self) -> None:
        from centerloss.plots.curves import draw_curves

        write_json(self._run.path / _HISTORY, self._series)
        if any(self._series.values()):
            losses = {o.top: o.title for o in self._run.own_recipe.objectives}
            draw_curves(self._run.path / _CURVES, self._series, losses)


class Monitor:
    """What is done at each check: score the watched sets, keep the best, call back."""

    def __init__(
        self,
        run: Run,
        watched: Mapping[str, Dataset],
        history: History,
        callback: Callback | None,
        gpu: bool,
    ) -> None:
        self.run, self._history, self._callback, self._gpu = run, history, callback, gpu
        watches = {part: Watch(run, data) for part, data in watched.items()}
        self._watches = {k: watch for k, watch in watches.items() if len(watch.sample)}
        if "val" in self._watches:
            run.folder.claim(run.best_model.name)
        elif run.own_recipe.patience:
            raise Error(
                "--patience needs held-out images to score; pass --val or --hold-out"
            )

    def check(self, step: int, save: Callable[[Path], None]) -> bool:
        """Check the weights that `save` writes. True if the run is to stop."""
        if not (self._watches or self._callback):
            return False
        self.run.folder.claim(_WATCHED)
        weights = self.run.path / _WATCHED
        try:
            save(weights)
            model = Model(self.run.path, weights=weights, gpu=self._gpu)
            best = None
            for part, watch in self._watches.items():
                metric, value = watch.score(model)
                name = metric if part == "test" else f"{part}_{metric}"
                self._history.add(name, step, value)
                if part == "val" and _beats(value, watch.best_of(self.run)):
                    best = {
                        "step": step,
                        "metric": metric,
                        "value": value,
                    } | watch.about
            stop = self._callback and self._callback(
                step, self._history.latest(), model
            )
            if best:
                weights.replace(self.run.best_model)
                self.run = replace(self.run, best=best)
                self.run.save()
        finally:
            weights.unlink(missing_ok=True)
        if stop or (self.is_out_of_patience and step < self.run.own_recipe.steps):
            why = "the callback asked to" if stop else "val has stopped improving"
            log.info("stopping at step %s: %s", f"{step:,}", why)
            return True
        return False

    @property
    def is_out_of_patience(self) -> bool:
        values, patience = self._history.on_val(), self.run.own_recipe.patience
        return bool(values) and 0 < patience < len(values) - int(np.argmax(values))

    def warn_if_the_start_is_best(self) -> None:
        best, values = self.run.best, self._history.on_val()
        if best and best["step"] == 0 and len(values) > 1:
            metric = best["metric"]
            log.warning(
                "training did not beat the starting model, so that is %s. Its %s on "
                "val is %s, and the final model's is %s",
                *(self.run.best_model.name, metric),
                *(show(metric, best["value"]), show(metric, values[-1])),
            )
            if best["value"] == 1:
                log.warning("val is too easy to tell them apart; pass a harder --val")


def _beats(value: float, best: Mapping[str, Any]) -> bool:
    """Of equals the later is kept, as it has trained longer, but a start must lose."""
    if best and best["step"] == 0:
        return bool(value > best["value"])
    return bool(value >= best.get("value", 0))


class Watch:
    """A fixed sample of a held-out set, scored as `evaluate` would score it."""

    def __init__(self, run: Run, data: Dataset) -> None:
        self._digest = data.digest
        recipe, seen = run.own_recipe, run.seen()
        # Ten checks of this many take about a fifteenth of the run's time.
        size = min(recipe.steps * recipe.batch_size // 50, _MOST_IMAGES)
        size = max(min(size, _MOST_SCORES // len(run.classes)), _FEWEST_IMAGES)
        self._size: int = self.best_of(run).get("images", size)
        source = data.source()
        usable, self._same_names = source.labels >= 0, run.same_classes[data.digest]
        if seen:
            usable &= ~seen.holds(data.hashes)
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

    def score(self, model: Model) -> tuple[str, float]:
        """The name and value of the main figure."""
        scores = Scorer(model, (), self._same_names).classes(self.sample)
        metric, value = next(iter(figures(*scores.metrics.popitem()).items()))
        return metric, value or 0.0

    @property
    def about(self) -> dict[str, Any]:
        return {"data": self._digest, "images": self._size}

    def best_of(self, run: Run) -> dict[str, Any]:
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
