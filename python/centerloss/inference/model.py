"""A trained run put to use: a net, and its named class tables."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import centerloss
from centerloss.data.batches import Batch, UnreadableImage, read_batches
from centerloss.data.faces import each_face
from centerloss.data.opening import Data, Input, Inputs, open_data, open_images
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import PathLike, read_json
from centerloss.inference import answers, calibration, embedded, pickling, rejection
from centerloss.inference.answers import Lookup, Prediction, Ranker, Verdict
from centerloss.inference.calibration import Calibration
from centerloss.inference.digests import digest_arrays
from centerloss.inference.embedded import Embedded, Output
from centerloss.inference.feature_file import write_features
from centerloss.inference.feature_net import FeatureNet, Features
from centerloss.inference.provenance import Provenance
from centerloss.inference.rejection import Rejection
from centerloss.inference.showing import write_pictures
from centerloss.metrics.arrays import rows_of, similarities
from centerloss.metrics.centers import Centers, class_means, read_only
from centerloss.metrics.tables import ClassTable
from centerloss.nets.weights import Weights, copy_with, read_weights
from centerloss.report import log, progress
from centerloss.run import CENTERS, CLASSIFIER, Run

_BATCH_PIXELS = 500_000
_SMALL_TABLE = 2**22


class Model:
    """The net of a run, with the run's own preprocessing. Threads may share one.

    Images are given as one or several of: an image file, a folder, anything that
    `convert` reads or wrote, a PIL image, or a uint8 array (rows, columns[, RGB]).
    The keywords `root` and `pattern` are as in `convert`. The `precision` "bf16" is
    faster. Like a GPU, it changes only the rounding, and so shares the thresholds and
    galleries of "float32".
    """

    def __init__(
        self,
        run: PathLike,
        *,
        weights: PathLike | None = None,
        gpu: bool = False,
        precision: str = "float32",
    ) -> None:
        self.run = Run.open(run)
        self.classes = self.run.classes
        self.weights = self.run.weights() if weights is None else Path(weights)
        owner = None if weights is None else Run.owning(weights)
        if owner and self.run.tables and owner.classes != self.classes:
            raise Error(
                f"{weights} has the classes of {owner.path}, which are not those of "
                f"{run}; use it with its own run"
            )
        self._gpu, self.precision = gpu, precision
        self._net = FeatureNet(self.run, self.weights, gpu, precision)
        self.tables = {name: self._read_table(name) for name in self.run.tables}
        pixels = self.run.format.height * self.run.format.width
        self._batch_size = min(_BATCH_PIXELS // pixels + 1, 256)
        self._centers: Centers | None = None
        self._tables_digest = ""
        self._saved: set[str] = set()  # The digests of what `save` has written.
        self._file = _identity(self.weights)
        self._copy: Any = None  # Keeps the temporary run of an unpickled model alive.

    def _read_table(self, name: str) -> ClassTable:
        vectors, bias = self.run.rows(name, self.weights)
        if vectors.size < _SMALL_TABLE:  # In memory it is aligned, and so faster.
            vectors = read_only(vectors.copy())
        kind = self.run.tables[name]
        return ClassTable(vectors, kind.scoring, bias, kind.scale)

    @cached_property
    def net(self) -> Any:
        """The deploy net as a `caffe.Net`. Changes to it hold for this model."""
        net = self._net.open()
        table = self.run.tables.get(CLASSIFIER)
        if table and table.layer in net.params:
            blobs = self._net.weights[table.layer]
            bias = None if table.bias is None else blobs[table.bias]
            self.tables[CLASSIFIER] = self.tables[CLASSIFIER].with_rows(
                blobs[table.blob], bias
            )
        return net

    @property
    def layer_weights(self) -> Weights:
        """Each layer's blobs, with any changes made through `net`."""
        return self._net.weights

    @property
    def digest(self) -> str:
        """Of all that changes a feature: the preparation, the layers, the weights."""
        return self._net.digests.features

    @property
    def digests(self) -> list[str]:
        """Those that a threshold or a gallery of these features may be stored under."""
        ours, version2 = self._net.digests
        # The older one covers less, so it holds only for a run that it was made of.
        return [ours, version2] if self.run.made_in <= 2 else [ours]

    @property
    def tables_digest(self) -> str:
        if self._net.is_open or not self._tables_digest:
            tables = self.tables.values()
            biases = [
                t.bias for t in tables if t.scoring == "dot" and t.bias is not None
            ]
            self._tables_digest = digest_arrays([*(t.vectors for t in tables), *biases])
        return self._tables_digest

    @property
    def history(self) -> dict[str, list[list[float]]]:
        """Each curve of its training, as [step, value] pairs."""
        path = self.run.path / "history.json"
        return read_json(path) if path.is_file() else {}

    @property
    def provenance(self) -> Provenance:
        """What it was fitted to, as far as that is known."""
        changed = self._net.is_open and any(
            not np.array_equal(live.ravel(), stored.ravel())
            for name, blobs in self._net.weights.items()
            for live, stored in zip(blobs, self._net.stored[name], strict=True)
        )
        return self._provenance.with_images(None) if changed else self._provenance

    @cached_property
    def _provenance(self) -> Provenance:
        found = Provenance.of_weights(self.run, self.weights)
        # The run may have been trained again since this model was opened.
        return (
            found if _identity(self.weights) == self._file else found.with_images(None)
        )

    @property
    def feature_width(self) -> int:
        return self._net.width(self.run.feature)

    @property
    def calibration(self) -> Calibration | None:
        """The threshold for pairs that `calibrate` found for these features."""
        folders = (calibration.folder_of(self.run.path, each) for each in self.digests)
        return next(filter(None, map(calibration.find, folders)), None)

    @property
    def rejection(self) -> Rejection | None:
        """The threshold for "unknown" that `calibrate` found with `keep`."""
        if not rejection.any_in(self.run.path):  # Digests read all the weights.
            return None
        digests = self.digest, self.tables_digest
        return rejection.find(rejection.folder_of(self.run.path, *digests))

    @property
    def centers(self) -> Centers:
        """Fixed. Assign to set the centers of the classes named, then `save`."""
        if self._centers is None:
            table = self._table(CENTERS)
            self._centers = Centers(self.classes, table.vectors, table.scoring)
        return self._centers

    @centers.setter
    def centers(self, centers: Centers) -> None:
        table, rows = self._table(CENTERS), rows_of(centers.classes, self.classes)
        answers.check_width(centers.vectors, table.vectors)
        if (rows < 0).any():
            raise Error(
                f"the model has no class {centers.classes[rows.argmin()]!r}; keep the "
                "ones it has with `centers.for_classes(model.classes)`, or fine-tune "
                "to add classes"
            )
        vectors = table.vectors.copy()
        vectors[rows] = centers.vectors
        self.tables[CENTERS] = table.with_rows(read_only(vectors))
        self._provenance = self._provenance.with_images(centers.images)
        self._centers, self._tables_digest = None, ""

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
        if path is None and self._copy:
            raise Error("this model was unpickled away from its run; give save a path")
        path = self.run.model if path is None else Path(path)
        if path.exists():
            theirs = read_weights(path)
            if theirs.keys() != self._net.stored.keys():
                raise Error(f"{path} holds another net; choose another name")
            ours = {self._net.digests_of(self._net.stored).features, *self._saved}
            if not overwrite and self._net.digests_of(theirs).features not in ours:
                raise Error(
                    f"{path} holds other weights; choose another name or pass "
                    "overwrite=True"
                )
        provenance, as_model = self.provenance, path.resolve() == self.run.model
        # The record comes first, so that a kill cannot leave weights that it lacks.
        if owner := Run.open(self.run.path) if as_model else Run.owning(path):
            same_pixels = owner.format == self.run.format
            (provenance if same_pixels else provenance.with_images(None)).add_to(owner)
        self._write(path)
        self._saved.add(self.digest)
        if as_model:
            self.run.folder.record(self.run.model)

    def _write(self, path: Path) -> None:
        changes = {k: dict(enumerate(v)) for k, v in self._net.weights.items()}
        if table := self.run.tables.get(CENTERS):
            changes[table.layer][table.blob] = self.tables[CENTERS].vectors
        copy_with(self.weights, path, changes)

    def __getstate__(self) -> dict[str, Any]:
        packed = pickling.pack(self.run, self.weights, self._write)
        about = {"digest": self.digest, "provenance": self.provenance}
        computing = {"gpu": self._gpu, "precision": self.precision}
        return about | {"run": packed, "computing": computing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        run, weights, copy = pickling.unpack(state["run"])
        Model.__init__(self, run, weights=weights, **state["computing"])
        self._copy, self._provenance = copy, state["provenance"]
        if self.digest != state["digest"]:
            raise Error("the model's run was changed before the model was pickled")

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
                yield Output(batch, self._net.forward(batch.pixels, blobs))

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
                return self._net.forward(pixels, [feature])[feature]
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
        source, feature = (
            open_images(images, self.run.format, **reading),
            self.run.feature,
        )
        batches = (
            (batch.rows, blobs[feature]) for batch, blobs in self.outputs(source)
        )
        about = {"weights": str(self.weights), "weights_digest": self.digest}
        write_features(source, batches, self.feature_width, about, Path(out), overwrite)
        return len(source)

    def show(self, images: Inputs, out: PathLike, **reading: Any) -> None:
        """Write each image as the net sees it, as a PNG file in the folder `out`."""
        source = open_images(images, self.run.format, **reading)
        write_pictures(
            each_face(source, self.run.format).source, self.run.format, Path(out)
        )

    @property
    def ranker(self) -> Ranker:
        if not self.tables:
            raise Error(f"{self.run.path} has no classes; give predict a gallery")
        found = {k: Lookup(self.run.tables[k].input, v) for k, v in self.tables.items()}
        return Ranker(self.classes, found.get(CLASSIFIER), found.get(CENTERS))

    def predict(
        self,
        images: Inputs,
        top: int = 1,
        centers: Centers | None = None,
        **options: Any,
    ) -> list[list[Prediction]]:
        """Each image's `top` classes; none for an image that cannot be read.

        They go by the classifier. With `centers`, or if the model has no classifier,
        they go by the nearest center. A photo of several faces has `top` for each,
        from left to right. The options are those of `predictions`.
        """
        return list(self.predictions(images, top, centers, **options))

    def predictions(
        self,
        images: Inputs,
        top: int = 1,
        centers: Centers | None = None,
        *,
        keep: float | None = None,
        threshold: float | None = None,
        score: str | None = None,
        **reading: Any,
    ) -> Iterator[list[Prediction]]:
        """`predict`, an image at a time.

        Once the model has a `rejection`, an image that fails it gets one `UNKNOWN`.
        `keep` sets another share than the calibrated one, and `threshold` your own
        limit on `score`, which is the calibrated one or else the probability.
        """
        source = open_images(images, self.run.format, **reading)
        if centers is None:
            ranker, held = self.ranker, self.rejection
            stale = not held and rejection.any_in(self.run.path)
            if stale and keep is None and threshold is None:
                raise Error(
                    f'{self.run.path} has a threshold for "unknown", but for other '
                    "weights or centers; run `calibrate --keep` again, or pass --keep 1"
                )
        else:
            lookup = Lookup(self._center_blob, centers.table)
            ranker, held = Ranker(centers.classes, None, lookup), None
        score, limit = rejection.rule(held, ranker.measures, keep, threshold, score)

        def decide(ranked: list[Prediction]) -> list[Prediction]:
            known = limit is None or answers.accepted(ranked[:1], score, limit)
            return ranked if known else answers.as_unknown(ranked)

        return self.answers(source, ranker, top, decide)

    def answers(
        self,
        source: Source,
        ranker: Ranker,
        top: int,
        decide: Callable[[list[Prediction]], list[Prediction]],
    ) -> Iterator[list[Prediction]]:
        """What `decide` makes of each image's ranking, or of each face's in it."""
        faces = each_face(source, self.run.format)
        outputs = self.outputs(faces.source, ranker.blobs)
        found = map(decide, ranker.rank_all(faces.source, outputs, top))
        return answers.by_image(faces, found)

    def verify(
        self, first: Input, second: Input, threshold: float | None = None
    ) -> Verdict:
        """Whether two images show one class, by default at the calibrated threshold."""
        if threshold is None:
            if (calibrated := self.calibration) is None:
                raise calibration.missing(self.run.path, "pass --threshold")
            threshold = calibrated.threshold
        calibration.check_threshold(threshold)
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
        return Centers(classes, read_only(means), images=found.hashes)

    def export(self, out: PathLike, overwrite: bool = False, **options: Any) -> None:
        """Write this model for other runtimes."""
        centerloss.export(self, out, overwrite, **options)


def _identity(file: Path) -> tuple[int, int] | None:
    """Changes when the file is replaced."""
    return (file.stat().st_ino, file.stat().st_mtime_ns) if file.exists() else None


def _with_progress(batches: Iterable[Batch], total: int) -> Iterator[Batch]:
    with progress("embedding", total, "image") as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch.rows) + len(batch.unreadable))
