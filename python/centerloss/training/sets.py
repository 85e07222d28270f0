"""The data of a run: what it trains on, and the sets that it draws curves of."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from centerloss.data.conversion import as_datasets
from centerloss.data.dataset import Dataset, find_datasets
from centerloss.data.images import ImageFormat
from centerloss.data.opening import Data
from centerloss.data.seen import Seen, compare_classes, unknown_classes
from centerloss.data.source import WHOLE
from centerloss.data.writer import write_parts
from centerloss.errors import Error
from centerloss.recipe import Recipe
from centerloss.run import Run

# A run's subfolders: for data that it converted, and for the parts of `hold_out`.
_CONVERTED, _SPLIT = "converted", "data"


@dataclass(frozen=True)
class Sets:
    train: Dataset
    watched: dict[str, Dataset]  # "val" and "test", if there are such.

    @classmethod
    def open(
        cls, data: Data, others: dict[str, Data], folder: Path, like: ImageFormat | None
    ) -> "Sets":
        """What is not converted yet is converted into the run's `folder`."""
        parts = as_datasets(data, folder / _CONVERTED / "data", like=like)
        train = _pick(parts, "train")
        watched = {"val": parts["val"]} if "val" in parts else {}
        if not watched and "test" in parts and parts["test"].classes == train.classes:
            watched["test"] = parts["test"]
        for part, other in others.items():
            parts = as_datasets(other, folder / _CONVERTED / part, like=train.format)
            watched[part] = _pick(parts, part, *(parts if len(parts) == 1 else ()))
        for each in watched.values():
            if not train.format.takes(each.format):
                raise Error(f"convert {each.path} with `--like {train.path}`")
        return cls(train, watched)

    def split(self, recipe: Recipe, folder: Path) -> "Sets":
        """With a val part taken from `train`. Both are written to the run's folder."""
        if "val" in self.watched:
            raise Error(f"there is a val part already: {self.watched['val'].path}")
        kept, held = self.train.source().hold_out(recipe.hold_out, recipe.hold_out_by)
        parts = write_parts(
            {"train": kept, "val": held}, folder / _SPLIT, self.train.format
        )
        if self.train.path.is_relative_to(folder.resolve() / _CONVERTED):
            shutil.rmtree(self.train.path)  # One copy in the run is enough.
        return Sets(parts["train"], {"val": parts["val"], **self.watched})

    def watched_paths(self, folder: Path) -> dict[str, str]:
        """For `Run.watched`. Those in the run's `folder` are relative to it."""
        top = folder.resolve()
        paths = {part: data.path for part, data in self.watched.items()}
        return {
            part: str(path.relative_to(top) if path.is_relative_to(top) else path)
            for part, path in paths.items()
        }

    def of(self, run: Run) -> "Sets":
        """The sets of a run that was started on these. Its own copies come first."""
        train, watched = self.train, dict(self.watched)
        for part, path in run.watched.items():
            with suppress(Error):  # If it is gone, so is its curve.
                stored = Dataset.open(run.path / path)
                given = watched.setdefault(part, stored)
                if not Path(path).is_absolute() and given.digest == stored.digest:
                    watched[part] = stored
        if run.own_recipe.hold_out:
            parts = find_datasets(run.path / _SPLIT)
            return Sets(parts["train"], {"val": parts["val"], **watched})
        if (run.path / _CONVERTED / "data").is_dir():
            train = _pick(find_datasets(run.path / _CONVERTED / "data"), "train")
        return Sets(train, watched)

    @property
    def for_caffe(self) -> Dataset | None:
        """What `caffe train` can test on, which must have the trained classes."""
        same = (d for d in self.watched.values() if d.classes == self.train.classes)
        return next(same, None)

    def related_to(self, run: Run, said: bool | None) -> Run:
        """Record for each watched set whether its names mean the trained classes."""
        verdicts, seen = dict(run.same_classes), run.seen()
        for data in self.watched.values():
            if said is not None or data.digest not in verdicts:
                verdicts[data.digest] = watched_classes(
                    run.classes, seen, data, run.own_recipe, said
                )
        return replace(run, same_classes=verdicts)


def watched_classes(
    trained: list[str],
    seen: Seen | None,
    data: Dataset,
    recipe: Recipe,
    said: bool | None,
) -> bool:
    """Whether a `trained` class's name means that class in the held-out `data`.

    `said` is the caller's word. In fine-tuning it is about the parent's classes, and
    counts here only where nothing else tells.
    """
    same = compare_classes(trained, seen, data.source(), data.format)
    if said is not None and (same is None or recipe.weights == "none"):
        return said
    if same is None:
        raise unknown_classes("the training set", "the set to score")
    return same


def _pick(parts: dict[str, Dataset], *wanted: str) -> Dataset:
    for name in (*wanted, WHOLE):
        if name in parts:
            return parts[name]
    folder = next(iter(parts.values())).path.parent
    raise Error(f"{folder} has no {wanted[0]} part, only {', '.join(parts)}")
