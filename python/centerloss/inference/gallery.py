"""Enrolled classes to search, and a threshold that turns strangers away."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from centerloss.data.index import Hashes, hash_pixels
from centerloss.data.opening import Data, Inputs, open_data, open_images, paths_in
from centerloss.data.readers.arrays import of_array
from centerloss.data.source import UNLABELLED, Source
from centerloss.errors import Error
from centerloss.files import Kind, OutputFolder, PathLike, read_json, write_json
from centerloss.inference import answers, calibration
from centerloss.inference.answers import Lookup, Prediction, Ranker
from centerloss.inference.calibration import Calibration, read_array
from centerloss.inference.model import Model
from centerloss.inference.naming import named
from centerloss.inference.rejection import rule_text
from centerloss.metrics.arrays import Floats, Labels, as_features, blocks, rows_of
from centerloss.metrics.centers import Centers, class_means, read_only
from centerloss.metrics.identification import lowest_stranger_rate, threshold_for
from centerloss.metrics.verification import supports
from centerloss.report import log

MARKER = "gallery.json"
KIND = Kind("gallery", MARKER)
FAR = 0.01
_IMAGE = np.dtype([("label", "<i8"), ("hash", "<u8")])
_ACCEPTED_STRANGERS = 50  # Enough to place a threshold; more only cost time.


class Gallery:
    """The mean feature of each enrolled class. It fits one model's features only.

    Without a `model`, it takes ready features alone.
    """

    def __init__(self, model: Model | None = None) -> None:
        self.model = model
        self.centers = Centers([], np.zeros((0, model.feature_width if model else 0)))
        self.own_threshold: float | None = None  # Used in place of a calibrated one.
        self.unreadable = 0  # The images that the last `enrol` had to leave out.
        self._images = np.zeros(0, _IMAGE)
        self._thresholds: dict[str, float] = {}
        self._revision = ""  # Of the folder that this was last read from or saved to.
        self._weights = {"weights": None, "weights_digest": None}  # As stored.

    @classmethod
    def of(cls, path: PathLike, model: Model, **reading: Any) -> "Gallery":
        """The gallery that was saved at `path`, or a new one of the images there."""
        if is_gallery(Path(path)):
            return cls.open(path, model)
        gallery = cls(model)
        gallery.enrol(path, **reading)
        return gallery

    @classmethod
    def open(cls, path: PathLike, model: Model | None = None) -> "Gallery":
        folder, gallery = Path(path), cls(model)
        if not is_gallery(folder):
            raise Error(f"{path} is not a gallery; make one with `centerloss enrol`")
        keys = (*gallery._weights, "revision", "thresholds", "classes")
        stored = read_json(folder / MARKER, *keys)
        if model and stored["weights_digest"] is None:
            raise Error(
                f"{path} holds ready features of no known model; open it with none"
            )
        if model and stored["weights_digest"] not in model.digests:
            raise Error(
                f"{path} was enrolled with other weights or another preparation of the "
                f"images, whose digest is {stored['weights_digest']} and not "
                f"{model.digest}; use that model (it was {stored['weights']}), or "
                "enrol the images again"
            )
        gallery._weights = {key: stored[key] for key in gallery._weights}
        gallery.own_threshold = stored.get("threshold")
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
    def _model(self) -> Model:
        if self.model is None:
            raise Error("the gallery has no model; use enrol_features and search")
        return self.model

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
        format, paths = self._model.run.format, paths_in(cast(Data, images))
        if name is None and len(paths) == 1 and paths[0].is_dir():
            parts = open_data(paths[0], format, **reading)
            images = parts.pick("gallery", "train") if len(parts) > 1 else images
        source = open_images(images, format, **reading)
        if name is None:  # Junk and distractors are nobody.
            source = source.select(source.labels >= UNLABELLED)
        found = self._model.embedded(named(source, name))
        self.unreadable = len(source) - len(found)
        by_file = (source.labels[found.rows] < 0) & (name is None)
        return self._add(found.source, found.features, found.hashes, by_file)

    def enrol_features(self, features: ArrayLike, name: str | ArrayLike) -> int:
        """`enrol` for ready features, a row each."""
        rows = as_features(features)
        if self.model or self.classes:
            answers.check_width(self.centers.vectors, rows)
        names = np.broadcast_to(name, len(rows)) if np.ndim(name) == 0 else name
        source = of_array(rows, names, name="the features")
        if (source.labels < 0).any():
            raise Error(
                f"row {source.labels.argmin()} has no name to be enrolled under"
            )
        return self._add(named(source, None), rows, hash_pixels(rows), False)

    def _add(
        self, source: Source, features: Floats, hashes: Hashes, by_file: Any
    ) -> int:
        """`by_file` marks the records that are named by their files."""
        classes = list(dict.fromkeys([*self.classes, *source.compact().classes]))
        new = np.empty(len(source), _IMAGE)
        new["label"], new["hash"] = source.labels_in(classes), hashes
        old, both = len(self._images), np.concatenate([self._images, new])
        firsts = np.unique(both, return_index=True)[1]
        fresh = np.isin(np.arange(old, len(both)), firsts)
        labels = np.where(fresh, new["label"], -1)
        had, counts = self.counts, np.bincount(both["label"][firsts])
        # Two people's folders may both hold a 1.jpg, and those must not become one.
        for row in np.flatnonzero(by_file & fresh & (counts[labels] > 1))[:1].tolist():
            raise Error(
                f"{source.origin(row)} would join another image as "
                f"{classes[labels[row]]!r}, by its file's name; say whose it is with "
                "--name, or give the folder that has a folder for each class"
            )
        means = class_means(features, labels, len(classes))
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
        with OutputFolder(folder, KIND).stage(overwrite or grows) as stage:
            if grows and read_json(folder / MARKER).get("revision") != self._revision:
                raise Error(
                    f"{path} holds another gallery, or was changed meanwhile; open it "
                    "and enrol again, or pass --overwrite"
                )
            np.save(stage / "centers.npy", self.centers.vectors)
            np.save(stage / "images.npy", self._images)
            weights: dict[str, Any] = self._weights
            if model := self.model:
                weights = {
                    "weights": str(model.weights),
                    "weights_digest": model.digest,
                }
            description = weights | {
                "threshold": self.own_threshold,
                "revision": revision,
                "thresholds": self._thresholds,
                "classes": self.classes,
            }
            write_json(stage / MARKER, description, 3)
        self._revision = revision

    def threshold(self, far: float | None = None) -> float:
        """The similarity that at most a share `far` of strangers exceed with anyone.

        The model's calibration images are looked up in this very gallery, so the rate
        holds whatever its size, and however many images each class has. If they are too
        few for `far`, it is the strictest that they give: see `promised_far`.
        """
        if not self.classes:
            raise Error("the gallery is empty")
        if far is None and self.own_threshold is not None:
            return self.own_threshold
        calibration.check_rate(far := FAR if far is None else far)
        if far == 1:
            return -np.inf
        held = self._calibration()
        key = f"{held.computed_on['data_digest']} {held.far} {far}"
        if key not in self._thresholds:
            lowest = lowest_stranger_rate(held.labels)
            rows = slice(round(_ACCEPTED_STRANGERS / min(far, FAR)))
            found = self.centers.table.search(
                held.features[rows], without=self._enrolled_as(held)[held.labels[rows]]
            )
            allowed = calibration.rate_to_allow(far, lowest)
            limit = threshold_for(found.scores[found.rows >= 0], allowed)
            # Among a few enrolled classes, strangers may resemble each other more.
            strictest = max(limit, held.threshold)
            self._thresholds[key] = limit if supports(far, lowest) else strictest
        return self._thresholds[key]

    def promised_far(self, far: float = FAR) -> float:
        """`far`, or the lowest rate that the calibration supports if that is higher."""
        return max(far, lowest_stranger_rate(self._calibration().labels))

    def _calibration(self) -> Calibration:
        ways = "pass --threshold, or --far 1 to give every image a name"
        if self.model is None:
            raise Error(f"a gallery with no model has no calibration; {ways}")
        if (held := self.model.calibration) is None:
            raise calibration.missing(self.model.run.path, ways)
        return held

    def announce_threshold(
        self, far: float | None = None, threshold: float | None = None
    ) -> float:
        """The threshold that `predict` uses. It is logged, with what it promises."""
        if far is not None and threshold is not None:
            raise Error("give --far or --threshold, not both")
        limit = (
            self.threshold(far) if threshold is None or not self.classes else threshold
        )
        if far is None and (threshold, self.own_threshold) != (None, None):
            calibration.check_threshold(limit)
            log.info("%s", rule_text("similarity", limit))
        elif far != 1:
            held, far = self._calibration(), far or FAR
            promised, name = self.promised_far(far), held.computed_on["data"]
            calibration.note_if_unsupported(
                far, promised, held.labels, name, "a gallery"
            )
            log.info(
                "%s, which at most %.3g%% of strangers exceed in this gallery",
                *(rule_text("similarity", limit), 100 * promised),
            )
        return limit

    def _enrolled_as(self, held: Calibration) -> Labels:
        """Each calibration class's row here, or -1. It is a stranger to the others."""
        rows = rows_of(held.classes, self.classes)
        _, theirs, ours = np.intersect1d(
            held.hashes, self._images["hash"], return_indices=True
        )
        rows[held.labels[theirs]] = self._images["label"][ours]
        return rows

    def predict(
        self, images: Inputs, top: int = 1, far: float | None = None, **options: Any
    ) -> list[list[Prediction]]:
        """Each image's `top` classes above the threshold, or else one `UNKNOWN`."""
        return list(self.predictions(images, top, far, **options))

    def predictions(
        self,
        images: Inputs,
        top: int = 1,
        far: float | None = None,
        *,
        threshold: float | None = None,
        **reading: Any,
    ) -> Iterator[list[Prediction]]:
        """`predict`, an image at a time."""
        model, limit = self._model, self.announce_threshold(far, threshold)
        source = open_images(images, model.run.format, **reading)
        ranker = self._ranker(model.run.feature)
        return model.answers(source, ranker, top, partial(_above, limit))

    def search(
        self,
        features: ArrayLike,
        top: int = 1,
        far: float | None = None,
        *,
        threshold: float | None = None,
    ) -> list[list[Prediction]]:
        """`predict` for ready features. Each `image` is the number of a row."""
        rows, limit = as_features(features), self.announce_threshold(far, threshold)
        found = self._ranker("").rank(map(str, range(len(rows))), {"": rows}, top)
        return [_above(limit, ranked) for ranked in found]

    def _ranker(self, blob: str) -> Ranker:
        return Ranker(self.classes, None, Lookup(blob, self.centers.table))


def is_gallery(path: Path) -> bool:
    OutputFolder(path, KIND).recover()
    return (path / MARKER).is_file()


def _above(limit: float, ranked: list[Prediction]) -> list[Prediction]:
    return answers.accepted(ranked, "similarity", limit) or answers.as_unknown(ranked)
