"""A trained run put to use: a backbone, and its named class tables."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.batches import Batch, UnreadableImage, read_batches
from centerloss.data.opening import Data, Input, Inputs, open_data, open_images
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import PathLike, written
from centerloss.inference import calibration, embedded
from centerloss.inference.answers import Prediction, Verdict, check_width, rank
from centerloss.inference.backbone import Backbone, Features
from centerloss.inference.calibration import Calibration
from centerloss.inference.embedded import Embedded, Output
from centerloss.metrics.arrays import rows_of, similarities
from centerloss.metrics.centers import Centers, class_means, read_only
from centerloss.metrics.tables import ClassTable
from centerloss.nets.weights import Weights, copy_with, read_weights
from centerloss.report import log, progress
from centerloss.run import CENTERS, CLASSIFIER, KIND, Run

_BATCH_PIXELS = 500_000
_SMALL_TABLE = 2**22


class Model:
    """The net of a run, with the run's own preprocessing. Threads may share one.

    Images are given as one or several of: an image file, a folder, anything that
    `convert` reads or wrote, a PIL image, or a uint8 array (rows, columns[, RGB]).
    The keywords `root` and `pattern` are as in `convert`.
    """

    def __init__(
        self, run: PathLike, *, weights: PathLike | None = None, gpu: bool = False
    ) -> None:
        self.run = Run.open(run)
        self.classes = self.run.classes
        self.weights = self.run.weights() if weights is None else Path(weights)
        self._backbone = Backbone(self.run, self.weights, gpu)
        self.tables = {name: self._read_table(name) for name in self.run.tables}
        pixels = self.run.format.height * self.run.format.width
        self._batch_size = min(_BATCH_PIXELS // pixels + 1, 256)
        self._centers: Centers | None = None
        self._saved: set[str] = set()  # The digests of what `save` has written.

    def _read_table(self, name: str) -> ClassTable:
        vectors, bias = self.run.rows(name, self.weights)
        if vectors.size < _SMALL_TABLE:  # In memory it is aligned, and so faster.
            vectors = read_only(vectors.copy())
        kind = self.run.tables[name]
        return ClassTable(vectors, bias, kind.scoring != "dot", kind.scale)

    @cached_property
    def net(self) -> Any:
        """The deploy net as a `caffe.Net`. Changes to it hold for this model."""
        net = self._backbone.open()
        table = self.run.tables.get(CLASSIFIER)
        if table and table.layer in net.params:
            blobs = self._backbone.weights[table.layer]
            self.tables[CLASSIFIER] = replace(
                self.tables[CLASSIFIER],
                vectors=blobs[table.blob],
                bias=None if table.bias is None else blobs[table.bias],
            )
        return net

    @property
    def layer_weights(self) -> Weights:
        """Each layer's blobs, with any changes made through `net`."""
        return self._backbone.weights

    @property
    def digest(self) -> str:
        """Equal for models that give the same features."""
        return self._backbone.digest

    @property
    def feature_width(self) -> int:
        return self._backbone.width(self.run.feature)

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found for these weights."""
        return calibration.find(calibration.folder_of(self.run.path, self.digest))

    @property
    def centers(self) -> Centers:
        """Fixed. Assign to set the centers of the classes named, then `save`."""
        if self._centers is None:
            self._centers = Centers(self.classes, self._table(CENTERS).vectors)
        return self._centers

    @centers.setter
    def centers(self, centers: Centers) -> None:
        table, rows = self._table(CENTERS), rows_of(centers.classes, self.classes)
        check_width(centers.vectors, table.vectors)
        if (rows < 0).any():
            raise Error(
                f"the model has no class {centers.classes[rows.argmin()]!r}; keep the "
                "ones it has with `centers.for_classes(model.classes)`, or fine-tune "
                "to add classes"
            )
        vectors = table.vectors.copy()
        vectors[rows] = centers.vectors
        self.tables[CENTERS] = replace(table, vectors=read_only(vectors))
        self._centers = None

    def _table(self, name: str) -> ClassTable:
        if name not in self.tables:
            raise Error(f"{self.run.path} has no {name}; see `compute_centers`")
        return self.tables[name]

    @property
    def _center_blob(self) -> str:
        """Behind a neck, the centers are not in the feature's space."""
        table = self.run.tables.get(CENTERS)
        return table.input if table else self.run.feature

    def save(self, path: PathLike | None = None, overwrite: bool = False) -> None:
        """Write the weights and centers, by default as the run's model.caffemodel.

        It replaces a file of the weights that this model began with, and with
        `overwrite`, other weights of this net.
        """
        path = self.run.model if path is None else Path(path)
        if path.exists():
            theirs = read_weights(path)
            if theirs.keys() != self._backbone.stored.keys():
                raise Error(f"{path} holds another net; choose another name")
            ours = {self._backbone.digest_of(self._backbone.stored), *self._saved}
            if not overwrite and self._backbone.digest_of(theirs) not in ours:
                raise Error(
                    f"{path} holds other weights; choose another name or pass "
                    "overwrite=True"
                )
        live = self.net.params if self._backbone.is_open else {}
        changes = {k: dict(enumerate(b.read() for b in v)) for k, v in live.items()}
        if table := self.run.tables.get(CENTERS):
            changes[table.layer] = {table.blob: self.tables[CENTERS].vectors}
        copy_with(self.weights, path, changes)
        self._saved.add(self.digest)
        if path.resolve() == self.run.model:
            written(self.run.path, KIND, self.run.model)

    def outputs(self, source: Source, blobs: Collection[str] = ()) -> Iterator[Output]:
        """Run the net over `source` in order. At least one image must be readable."""
        format, blobs = self.run.format, {self.run.feature, *blobs}
        batches = read_batches(source, format, self._batch_size, skip_unreadable=True)
        if len(source) > self._batch_size:
            batches = _with_progress(batches, len(source))
        failures: list[str] = []
        for batch in batches:
            failures += batch.unreadable.values()
            if len(failures) == len(source):
                raise UnreadableImage(failures[0])
            for message in batch.unreadable.values():
                log.warning("%s", message)
            if len(batch.rows):
                yield Output(batch, self._backbone.forward(batch.pixels, blobs))

    def embedded(self, source: Source, blobs: Collection[str] = ()) -> Embedded:
        """The features of all readable images, in bounded memory."""
        return embedded.gather(source, self.outputs(source, blobs), self.run.feature)

    def embed(self, images: Inputs, **reading: Any) -> Features:
        """The features of `images`, a row each; NaN for one that cannot be read."""
        format, feature = self.run.format, self.run.feature
        if isinstance(images, np.ndarray) and not reading:
            # Opening a source would take a small net as long as one image does.
            pixels = format.view(images)
            if pixels is not None and len(pixels) <= self._batch_size:
                return self._backbone.forward(pixels, [feature])[feature]
        source, features = open_images(images, format, **reading), None
        for batch, blobs in self.outputs(source):
            values = blobs[feature]
            if len(values) == len(source):
                return values
            if features is None:
                features = np.full((len(source), values.shape[1]), np.nan, np.float32)
            features[batch.rows] = values
        assert features is not None
        return features

    def embed_to(
        self, images: Inputs, out: PathLike, overwrite: bool = False, **reading: Any
    ) -> int:
        """Stream `embed`'s rows into the .npy file `out`, and return how many.

        A .json file of the same name lists each row's image.
        """
        from centerloss.inference.feature_file import write_features

        return write_features(self, images, Path(out), overwrite, **reading).rows

    def predict(
        self,
        images: Inputs,
        top: int = 1,
        centers: Centers | None = None,
        **reading: Any,
    ) -> list[list[Prediction]]:
        """Each image's `top` classes; none for an image that cannot be read.

        They go by the classifier. With `centers`, or if the model has no classifier,
        they go by the most similar center.
        """
        return list(self.predictions(images, top, centers, **reading))

    def predictions(
        self,
        images: Inputs,
        top: int = 1,
        centers: Centers | None = None,
        **reading: Any,
    ) -> Iterator[list[Prediction]]:
        """`predict`, an image at a time."""
        source = open_images(images, self.run.format, **reading)
        if centers is not None:
            names, near = centers.classes, (self._center_blob, centers.table)
            return rank(source, self.outputs(source, near[:1]), names, top, near, near)
        heads = {k: (self.run.tables[k].input, v) for k, v in self.tables.items()}
        if not heads:
            raise Error(f"{self.run.path} has no classes; give predict a gallery")
        outputs = self.outputs(source, [blob for blob, _ in heads.values()])
        chooser = heads.get(CLASSIFIER) or heads[CENTERS]
        return rank(source, outputs, self.classes, top, chooser, heads.get(CENTERS))

    def verify(
        self, first: Input, second: Input, threshold: float | None = None
    ) -> Verdict:
        """Whether two images show one class, by default at the calibrated threshold."""
        if threshold is None:
            if (calibrated := self.calibration) is None:
                raise calibration.missing(self.run.path, "pass --threshold")
            threshold = calibrated.threshold
        elif not -1 <= threshold <= 1:
            raise Error(f"the threshold is {threshold}; it must be from -1 to 1")
        features = [self.embed(image) for image in (first, second)]
        if count := next((len(rows) for rows in features if len(rows) != 1), 0):
            raise Error(f"verify takes one image on each side, not {count:,}")
        similarity = float(similarities(*features)[0])
        return Verdict(similarity > threshold, similarity, threshold)

    def compute_centers(self, data: Data, **reading: Any) -> Centers:
        """The mean feature of each class in `data`, trained on or not."""
        source = open_data(data, self.run.format, **reading).pick("train", "gallery")
        found = self.embedded(source.compact(), [self._center_blob])
        classes, features = found.source.classes, found.blobs[self._center_blob]
        means = class_means(features, found.source.labels, len(classes))
        return Centers(classes, read_only(means))

    def export(self, out: PathLike, overwrite: bool = False, **options: Any) -> None:
        """Write this model for other runtimes."""
        from centerloss.interchange.export import export

        export(self, out, overwrite, **options)


def _with_progress(batches: Iterable[Batch], total: int) -> Iterator[Batch]:
    with progress("embedding", total, "image") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch.rows) + len(batch.unreadable))
