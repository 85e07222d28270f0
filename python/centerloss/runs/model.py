"""A trained run put to use: features, predictions, centers and export."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from caffe.proto import caffe_pb2
from centerloss.data.batches import load_batches
from centerloss.data.discover import pick_split
from centerloss.data.inputs import Inputs, open_inputs, open_labelled
from centerloss.data.source import Sample, Source
from centerloss.errors import Error
from centerloss.files import (
    PathLike,
    check_output,
    whole_file,
    whole_folder,
    write_json,
)
from centerloss.metrics.centers import Centers
from centerloss.metrics.classification import ClassMoments
from centerloss.nets import loading
from centerloss.nets.head import CENTER_LOSS, CLASSIFIER, feature_layer
from centerloss.nets.portable import portable
from centerloss.report import log, progress
from centerloss.runs.run import Run, weights_of

_BATCH_PIXELS = 200_000
_EXPORT_MARKER = "model.json"


class Output(NamedTuple):
    samples: list[Sample]
    features: NDArray[np.float32]
    scores: NDArray[np.float32]  # The classifier's, before softmax, if asked for.


class Prediction(NamedTuple):
    image: str  # Its file, or the class that its record is stored under.
    name: str
    probability: float | None  # By softmax; None when chosen by nearest center.
    distance: float  # To the class's center.


class Model:
    """The net of a run that `train` wrote, with the run's own preprocessing.

    Images are given as one or several of: an image file, a folder, anything that
    `convert` reads or wrote, a PIL image, or a uint8 array (rows, columns[, RGB]).
    """

    def __init__(
        self, run: PathLike, *, weights: PathLike | None = None, gpu: bool = False
    ) -> None:
        self.run = Run.open(run)
        self.classes = self.run.classes
        self._gpu = gpu
        self._weights = self._latest_weights() if weights is None else Path(weights)

    def _latest_weights(self) -> Path:
        states = self.run.solver_states()
        step = max(states, default=0)
        if self.run.model.is_file() and step <= self.run.trained_steps:
            return self.run.model
        if not states:
            raise Error(f"{self.run.path} has no weights yet; train it with --resume")
        log.warning("%s: using its latest snapshot, of step %d", self.run.path, step)
        return weights_of(states[step])

    @cached_property
    def _deploy(self) -> Any:
        path = self.run.path / "deploy.prototxt"
        return loading.read_prototxt(path, caffe_pb2.NetParameter())

    @cached_property
    def net(self) -> Any:
        """The `caffe.Net`: the deploy net, and a last layer that holds the centers."""
        loading.use_device(self._gpu)
        net = loading.make_net(loading.with_centers(self._deploy))
        with loading.caffe_log():
            net.copy_from(str(self._weights))
        if not net.params[CLASSIFIER][0].read().any():
            raise Error(f"{self._weights} is damaged or holds another net's weights")
        return net

    @property
    def feature_width(self) -> int:
        return int(self.net.params[CENTER_LOSS][0].shape[1])

    @property
    def centers(self) -> Centers:
        """A copy. Assign to set the centers of the classes named, then `save`."""
        return Centers(self.classes, self.net.params[CENTER_LOSS][0].read())

    @centers.setter
    def centers(self, centers: Centers) -> None:
        self._check_width(centers)
        rows = {name: row for row, name in enumerate(self.classes)}
        if unknown := [name for name in centers.classes if name not in rows]:
            raise Error(
                f"the model has no class {unknown[0]!r}; keep the ones it has with "
                "`centers.for_classes(model.classes)`, or fine-tune to add classes"
            )
        table = self.net.params[CENTER_LOSS][0].data
        table[[rows[name] for name in centers.classes]] = centers.vectors

    def _check_width(self, centers: Centers) -> None:
        if centers.vectors.shape[1] != self.feature_width:
            raise Error(
                f"the centers are {centers.vectors.shape[1]} wide, and the model's "
                f"features {self.feature_width}"
            )

    def save(self, path: PathLike | None = None) -> None:
        """Write the weights and centers, by default as the run's model.caffemodel."""
        loading.save_weights(self.net, self.run.model if path is None else Path(path))

    def outputs(self, source: Source, scores: bool = False) -> Iterator[Output]:
        """Run the net over `source` in order, a batch at a time."""
        run, net = self.run, self.net
        last, feature = feature_layer(self._deploy)
        data = net.blobs["data"]
        mean = np.array(run.mean, np.float32)[:, None, None]
        size = min(_BATCH_PIXELS // (run.format.height * run.format.width) + 1, 256)
        with (
            progress("embedding", source.counts.total(), "image") as bar,
            _numpy_blas().limit(limits=None if self._gpu else 1),
        ):
            for batch in load_batches(source.samples(), run.format, size):
                loading.use_device(self._gpu)
                rows = len(batch.pixels)
                data.reshape(*batch.pixels.shape)
                net.blobs["label"].reshape(rows)
                values = np.subtract(batch.pixels, mean, out=data.data)
                values *= np.float32(run.scale)
                net.forward(end=CLASSIFIER if scores else last)
                features = net.blobs[feature].read().reshape(rows, -1).copy()
                if not np.isfinite(features).all():
                    raise Error(f"{self._weights} gives features that are not finite")
                logits = net.blobs[CLASSIFIER].read() if scores else features[:, :0]
                yield Output(batch.samples, features, logits.copy())
                bar.update(rows)

    def embed(self, images: Inputs) -> NDArray[np.float32]:
        """The features of `images`, a row each."""
        source = open_inputs(images, self.run.format)
        return np.concatenate([output.features for output in self.outputs(source)])

    def embed_to(self, images: Inputs, out: PathLike, overwrite: bool = False) -> int:
        """Stream the features into the .npy file `out`, and return how many.

        A .json file of the same name lists each row's image.
        """
        array, index = Path(out), Path(out).with_suffix(".json")
        if array.suffix != ".npy" or not array.parent.is_dir():
            raise Error(f"{out} must be a name ending in .npy, in a folder that exists")
        for path in (array, index):
            if path.exists() and not overwrite:
                raise Error(f"{path} exists; choose another name or pass --overwrite")
        source = open_inputs(images, self.run.format)
        names: list[str] = []
        shape = source.counts.total(), self.feature_width
        with whole_file(array) as stage, stage.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for output in self.outputs(source):
                file.write(output.features.data)
                names += map(_name_of, output.samples)
            if len(names) != shape[0]:
                raise Error("the images changed while they were being read")
            write_json(index, {"rows": names})
        return len(names)

    def predict(
        self, images: Inputs, top: int = 1, centers: Centers | None = None
    ) -> list[list[Prediction]]:
        """Each image's `top` classes by softmax, or by the nearest of `centers`."""
        return list(self.predictions(images, top, centers))

    def predictions(
        self, images: Inputs, top: int = 1, centers: Centers | None = None
    ) -> Iterator[list[Prediction]]:
        """`predict`, an image at a time."""
        if top < 1:
            raise Error(f"top is {top}; it must be 1 or more")
        by_softmax = centers is None
        centers = centers or self.centers
        self._check_width(centers)
        for output in self.outputs(open_inputs(images, self.run.format), by_softmax):
            distances = centers.distances(output.features)
            ranking = -distances
            if by_softmax:
                ranking = np.exp(output.scores - output.scores.max(1, keepdims=True))
                ranking /= ranking.sum(axis=1, keepdims=True)
            for row, best in enumerate(_best(ranking, top)):
                yield [
                    Prediction(
                        _name_of(output.samples[row]),
                        centers.classes[label],
                        float(ranking[row, label]) if by_softmax else None,
                        float(distances[row, label]),
                    )
                    for label in best
                ]

    def compute_centers(self, data: PathLike) -> Centers:
        """The mean feature of each class in `data`, trained on or not."""
        source = open_labelled(pick_split(Path(data), "train"), self.run.format)
        labels = {name: label for label, name in enumerate(source.classes)}
        moments = ClassMoments(len(labels), self.feature_width)
        for output in self.outputs(source):
            rows = np.array([labels[sample.label] for sample in output.samples])
            moments.add(output.features, rows)
        return Centers(labels, moments.means())

    def export(self, out: PathLike, overwrite: bool = False) -> None:
        """Write a deploy net and weights of stock layers, for any Caffe or OpenCV."""
        check_output(Path(out), [_EXPORT_MARKER], overwrite, [self.run.path])
        proto = portable(self._deploy)
        net = loading.make_net(proto)
        with whole_folder(Path(out)) as stage, loading.caffe_log():
            net.share_with(self.net)
            loading.write_prototxt(stage / "deploy.prototxt", proto)
            loading.save_weights(net, stage / "model.caffemodel")
            np.save(stage / "centers.npy", self.centers.vectors)
            description = {
                "feature": feature_layer(proto)[1],
                "format": asdict(self.run.format),
                "mean": self.run.mean,
                "scale": self.run.scale,
                "classes": self.classes,
            }
            write_json(stage / _EXPORT_MARKER, description)


@cache
def _numpy_blas() -> ThreadpoolController:
    """NumPy's own threads, which spin after each product and so halve Caffe's speed."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def _name_of(sample: Sample) -> str:
    return str(sample.image) if isinstance(sample.image, Path) else sample.label


def _best(ranking: NDArray[Any], top: int) -> Iterable[list[int]]:
    """The columns of each row's `top` largest values, largest first."""
    top = min(top, ranking.shape[1])
    if top == 1:
        return ([int(column)] for column in ranking.argmax(axis=1))
    columns = np.argpartition(-ranking, top - 1, axis=1)[:, :top]
    order = np.argsort(-np.take_along_axis(ranking, columns, 1), axis=1)
    best: list[list[int]] = np.take_along_axis(columns, order, 1).tolist()
    return best
