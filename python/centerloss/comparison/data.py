"""What a comparison trains on and what it scores, converted if they need to be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data import index
from centerloss.data.batches import read_batches
from centerloss.data.dataset import Dataset, find_datasets
from centerloss.data.opening import Data, open_data
from centerloss.data.readers import mnist
from centerloss.data.source import Source
from centerloss.data.survey import suggest_format
from centerloss.data.writer import write_parts
from centerloss.errors import Error
from centerloss.recipe import Recipe
from centerloss.training.defaults import is_foreign, parent_run

FOLDER = "data"
SPLIT = ("hold_out", "hold_out_by")  # Settings that apply once, for all the runs.
_HELD_OUT = 0.2


class ComparedData:
    """A "train" part, and "val", "test", or "query" and "gallery" to score.

    A comparison is for choosing, so it leaves a test part unseen if it can.
    """

    def __init__(
        self, data: Data | None, test: Data | None, settings: Mapping[str, Any]
    ) -> None:
        if data is None and test is not None:
            raise Error("--test needs --data")
        split = Recipe.create(**{name: settings.get(name) for name in SPLIT})
        parts = open_data(mnist.bundled_digits() if data is None else data)
        train = parts.pick("train")
        others = [name for name in ("val", "test") if name in parts][:1]
        if not others and {"query", "gallery"} <= parts.keys():
            others = ["query", "gallery"]
        is_split = test is None and bool(split.hold_out or not others)
        if test is not None:
            if split.hold_out:
                raise Error("give --test or --hold-out, not both")
            scored = {"test": open_data(test).pick("test", "val")}
        elif is_split:
            train, held = train.hold_out(split.hold_out or _HELD_OUT, split.hold_out_by)
            scored = {"val" if split.hold_out else "test": held}
        else:
            scored = {name: parts[name] for name in others}
        self.may_choose = is_split or "val" in scored  # By anything but a test set.
        self._sources = {"train": train, **scored}
        self._is_converted = not is_split and all(
            source.prepared for source in self._sources.values()
        )
        parent = parent_run(settings.get("weights"))
        if parent and is_foreign(parent) and not train.prepared:
            self.format = parent.format
        else:
            self.format = suggest_format(train)
        for source in scored.values():
            if (
                source.prepared
                and source.format
                and not self.format.takes(source.format)
            ):
                raise Error(f"convert {source.name} with `--like {train.name}`")

    def write(self, out: Path) -> None:
        if not self._is_converted:
            write_parts(self._sources, out / FOLDER, self.format)
        train, scored, *_ = self.open(out).values()
        train.check_trainable()
        if np.array_equal(np.sort(scored.hashes), np.sort(train.hashes)):
            raise Error(
                "the images to score are the training images; give only those, with "
                "no --test, and a share of them is held out"
            )

    def open(self, out: Path) -> dict[str, Dataset]:
        """The parts, with "train" first."""
        return {
            name: Dataset.open(part.name if self._is_converted else out / FOLDER / name)
            for name, part in self._sources.items()
        }

    def is_in(self, out: Path) -> bool:
        """Whether `write` would put the same images and labels there again."""
        if self._is_converted:
            return True
        stored = find_datasets(out / FOLDER) if (out / FOLDER).is_dir() else {}
        return stored.keys() == self._sources.keys() and all(
            stored[name].format == self.format
            and self._content(stored[name].source()) == self._content(source)
            for name, source in self._sources.items()
        )

    def _content(self, source: Source) -> int:
        """A hash of each image with its class and camera, whatever their order."""
        batches = read_batches(source, self.format)
        pixels = np.concatenate([batch.hashes for batch in batches])
        # The labels that mark junk and the like are negative, and index the end.
        names = [ascii(name).encode() for name in [*source.classes, -3, -2, -1]]
        classes = np.array(list(map(index.hash_bytes, names)), np.uint64)
        cameras = source.cameras.astype(np.uint64)
        return int(((pixels + cameras) * (classes[source.labels] | 1)).sum())
