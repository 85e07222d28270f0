"""Enrolled classes to search, and a threshold that turns strangers away."""

import unicodedata
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from centerloss.data.opening import Data, Inputs, open_data, open_images, paths_in
from centerloss.data.source import UNLABELLED, Source
from centerloss.errors import Error
from centerloss.files import Kind, PathLike, read_json, replacing, write_json
from centerloss.inference import calibration
from centerloss.inference.answers import UNKNOWN, Prediction, rank
from centerloss.inference.calibration import Calibration, read_array
from centerloss.inference.model import Model
from centerloss.metrics.arrays import Labels, blocks, rows_of
from centerloss.metrics.centers import Centers, class_means, read_only
from centerloss.metrics.identification import lowest_stranger_rate, threshold_for

MARKER = "gallery.json"
KIND = Kind("gallery", MARKER)
FAR = 0.01
_IMAGE = np.dtype([("label", "<i8"), ("hash", "<u8")])
_ACCEPTED_STRANGERS = 50  # Enough to place a threshold; more only cost time.


class Gallery:
    """The mean feature of each enrolled class. It fits one model's weights only."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.centers = Centers([], np.zeros((0, model.feature_width)))
        self._images = np.zeros(0, _IMAGE)
        self._thresholds: dict[str, float] = {}
        self._revision = ""  # Of the folder that this was last read from or saved to.

    @classmethod
    def open(cls, path: PathLike, model: Model) -> "Gallery":
        folder, gallery = Path(path), cls(model)
        if not is_gallery(folder):
            raise Error(f"{path} is not a gallery; make one with `centerloss enrol`")
        keys = ("weights", "weights_digest", "revision", "thresholds", "classes")
        stored = read_json(folder / MARKER, *keys)
        if stored["weights_digest"] != model.digest:
            raise Error(
                f"{path} was enrolled with other weights, whose digest is "
                f"{stored['weights_digest']} and not {model.digest}; use those (they "
                f"were in {stored['weights']}), or enrol its images again"
            )
        vectors = read_array(folder / "centers.npy")
        gallery.centers = Centers(stored["classes"], vectors)
        gallery._images = read_array(folder / "images.npy")
        if gallery._images.dtype != _IMAGE:
            raise Error(f"{folder / 'images.npy'} is damaged")
        gallery._thresholds = stored["thresholds"]
        gallery._revision = stored["revision"]
        return gallery

    @property
    def classes(self) -> tuple[str, ...]:
        return self.centers.classes

    @property
    def counts(self) -> Labels:
        """The images that each class was enrolled from."""
        return np.bincount(self._images["label"], minlength=len(self.classes))

    def enrol(
        self, images: Inputs, name: str | Sequence[str] | None = None, **reading: Any
    ) -> int:
        """Add images, and return how many were new.

        They belong to `name`, which may list one for each; or else to their classes;
        or else each to the name of its file. A class that is enrolled gains them.
        """
        format, paths = self.model.run.format, paths_in(cast(Data, images))
        if name is None and len(paths) == 1 and paths[0].is_dir():
            parts = open_data(paths[0], format, **reading)
            images = parts.pick("gallery", "train") if len(parts) > 1 else images
        source = open_images(images, format, **reading)
        if name is None:  # Junk and distractors are nobody.
            source = source.select(source.labels >= UNLABELLED)
        found = self.model.embedded(_named(source, name))
        classes = list(dict.fromkeys([*self.classes, *found.source.compact().classes]))
        new = np.empty(len(found), _IMAGE)
        new["label"], new["hash"] = found.source.labels_in(classes), found.hashes
        old, both = len(self._images), np.concatenate([self._images, new])
        firsts = np.unique(both, return_index=True)[1]
        fresh = np.isin(np.arange(old, len(both)), firsts)
        labels = np.where(fresh, new["label"], -1)
        had, counts = self.counts, np.bincount(both["label"][firsts])
        # Two people's folders may both hold a 1.jpg, and those must not become one.
        by_file = (source.labels[found.rows] < 0) & (name is None)
        for row in np.flatnonzero(by_file & fresh & (counts[labels] > 1))[:1].tolist():
            raise Error(
                f"{found.source.origin(row)} would join another image as "
                f"{classes[labels[row]]!r}, by its file's name; say whose it is with "
                "--name, or give the folder that has a folder for each class"
            )
        means = class_means(found.features, labels, len(classes))
        shares = had / counts[: len(had)]
        for part in blocks(len(had)):
            share, kept = shares[part, None], means[: len(had)][part]
            kept += share * (self.centers.vectors[part] - kept)
        self._set(Centers(classes, read_only(means)), both[np.sort(firsts)])
        return int(fresh.sum())

    def remove(self, *names: str) -> None:
        if absent := [name for name in names if name not in self.centers]:
            raise Error(f"{absent[0]!r} is not enrolled")
        kept = rows_of(self.classes, names) < 0
        images = self._images[kept[self._images["label"]]]
        images["label"] = (np.cumsum(kept) - 1)[images["label"]]
        classes = [self.classes[row] for row in np.flatnonzero(kept)]
        self._set(self.centers.for_classes(classes), images)

    def _set(self, centers: Centers, images: Any) -> None:
        self.centers, self._images, self._thresholds = centers, images, {}

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Without `overwrite`, it replaces only the gallery that this one grew from."""
        folder, revision = Path(path), uuid.uuid4().hex
        grows = is_gallery(folder) and not overwrite
        with replacing(folder, KIND, overwrite or grows) as stage:
            if grows and read_json(folder / MARKER).get("revision") != self._revision:
                raise Error(
                    f"{path} holds another gallery, or was changed meanwhile; open it "
                    "and enrol again, or pass --overwrite"
                )
            np.save(stage / "centers.npy", self.centers.vectors)
            np.save(stage / "images.npy", self._images)
            description = {
                "weights": str(self.model.weights),
                "weights_digest": self.model.digest,
                "revision": revision,
                "thresholds": self._thresholds,
                "classes": self.classes,
            }
            write_json(stage / MARKER, description, 2)
        self._revision = revision

    def threshold(self, far: float = FAR) -> float:
        """The similarity that a share `far` of strangers' images exceed with anyone.

        The model's calibration images are looked up in this very gallery, so the rate
        holds whatever its size, and however many images each class has.
        """
        calibration.check_rate(far)
        if not self.classes:
            raise Error("the gallery is empty")
        if far == 1:
            return -np.inf
        if (held := self.model.calibration) is None:
            raise calibration.missing(
                self.model.run.path, "pass --far 1 to give every image a name"
            )
        key = f"{held.computed_on['data_digest']} {far}"
        if key not in self._thresholds:
            lowest = lowest_stranger_rate(held.labels)
            calibration.require_enough(
                far, lowest, held.labels, held.computed_on["data"]
            )
            rows = slice(round(_ACCEPTED_STRANGERS / min(far, FAR)))
            found = self.centers.table.search(
                held.features[rows], without=self._enrolled_as(held)[held.labels[rows]]
            )
            self._thresholds[key] = threshold_for(found.scores[found.rows >= 0], far)
        return self._thresholds[key]

    def _enrolled_as(self, held: Calibration) -> Labels:
        """Each calibration class's row here, or -1. It is a stranger to the others."""
        rows = rows_of(held.classes, self.classes)
        _, theirs, ours = np.intersect1d(
            held.hashes, self._images["hash"], return_indices=True
        )
        rows[held.labels[theirs]] = self._images["label"][ours]
        return rows

    def predict(
        self, images: Inputs, top: int = 1, far: float = FAR, **reading: Any
    ) -> list[list[Prediction]]:
        """Each image's `top` classes above the threshold, or else one `UNKNOWN`."""
        return list(self.predictions(images, top, far, **reading))

    def predictions(
        self, images: Inputs, top: int = 1, far: float = FAR, **reading: Any
    ) -> Iterator[list[Prediction]]:
        """`predict`, an image at a time."""
        model, threshold = self.model, self.threshold(far)
        source = open_images(images, model.run.format, **reading)
        head = model.run.feature, self.centers.table
        for ranked in rank(
            source, model.outputs(source), self.classes, top, head, head
        ):
            accepted = [p for p in ranked if (p.similarity or 0) > threshold]
            yield accepted or [replace(p, name=UNKNOWN) for p in ranked[:1]]


def is_gallery(path: Path) -> bool:
    return (path / MARKER).is_file()


def _named(source: Source, name: str | Sequence[str] | None) -> Source:
    """`source` with a class for each record."""
    if not len(source):
        raise Error(f"{source.name} has no image with a class")
    if name is None:
        rows = np.flatnonzero(source.labels < 0)
        names = [Path(source.title(row)).stem for row in rows.tolist()]
    else:
        rows, names = np.arange(len(source)), np.ravel(name).astype(str).tolist()
        if len(names) not in (1, len(source)):
            raise Error(f"there are {len(names):,} names for {len(source):,} images")
    names = [unicodedata.normalize("NFC", text) for text in names]  # As classes are.
    classes = list(dict.fromkeys([*source.classes, *names]))
    labels = source.labels.copy()
    labels[rows] = rows_of(names, classes)
    source = replace(source, classes=classes, labels=labels).compact()
    if "" in source.classes:
        raise Error("an image has no name to be enrolled under; give it one")
    if UNKNOWN in source.classes:
        raise Error(
            f"{UNKNOWN!r} is the answer for strangers; enrol under another name"
        )
    return source
