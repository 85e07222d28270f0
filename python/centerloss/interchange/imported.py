"""What every import ends with: a run that is checked against the net it came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import caffe
from centerloss.data.faces import with_fit
from centerloss.data.images import ImageFormat
from centerloss.data.seen import SEEN, Seen
from centerloss.errors import Error
from centerloss.files import PathLike, replacing
from centerloss.inference.model import Model
from centerloss.interchange.class_names import Names, class_names, dataset_of
from centerloss.interchange.standardization import Standardization
from centerloss.nets import loading
from centerloss.nets.filling import filled_net
from centerloss.nets.layers import free_name
from centerloss.nets.weights import Weights, write_weights
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, KIND, Run, Table

Floats = NDArray[np.float32]
Size = int | tuple[int, int]  # Width and height.
# Of the largest value. Sound nets differ by about 1e-5, from the order of their sums.
_TOLERANCE = 1e-3
CHECKED_IMAGES = 3


class ClassRows(NamedTuple):
    """A classifier or centers in a net from elsewhere, and the blob that they score."""

    layer: str
    input: str
    rows: NDArray[Any]
    bias: NDArray[Any] | None = None


@dataclass
class Imported:
    """Caffe layers, with no Input, that lead from the blob `image` to `feature`."""

    net: Any
    weights: Weights
    image: str
    feature: str
    format: ImageFormat
    standardization: Standardization
    # What the source gives for a batch: "feature", and perhaps CLASSIFIER's scores.
    source: Callable[[Floats], Mapping[str, Floats]]
    tables: dict[str, ClassRows] = field(default_factory=dict)
    classes: Names | None = None

    def save(self, out: Path, overwrite: bool, files: list[Path]) -> Model:
        """Write the run `out`. `files` are the source's, with its weights last."""
        net, format = self.net, self.format
        data, means, scale = self.standardization.put_before(
            net, self.weights, self.image, format
        )
        tables, owner = self._add_tables(), Run.owning(files[-1])
        count = max((len(table.rows) for table in self.tables.values()), default=0)
        known = owner.classes if owner and len(owner.classes) == count else None
        names = class_names(known if self.classes is None else self.classes, count)
        with replacing(out, KIND, overwrite, files) as stage, loading.device(False):
            run = Run(stage, names, format, means, scale, data, self.feature, tables)
            filled = self._filled(files[-1])
            self._check(filled, run, files[0])
            # As in a trained run, the centers are in the caffemodel alone.
            weights = {t.layer: self.weights[t.layer] for t in tables.values()}
            for name, blobs in filled.params.items():
                weights[name] = [blob.read() for blob in blobs]
            loading.write_prototxt(stage / "deploy.prototxt", net)
            write_weights(run.model, weights)
            _with_history(run, owner, self.classes).save()
        held = ", ".join(f"{k} from {table.layer}" for k, table in self.tables.items())
        log.info("imported %s: %s; %s", files[0].name, format, held or "no classes")
        return Model(out)

    def _add_tables(self) -> dict[str, Table]:
        layers, tables = self.net.layer, {}
        if found := self.tables.get(CLASSIFIER):
            name, prob = free_name(layers, CLASSIFIER), free_name(layers, "prob")
            layer = layers.add(
                name=name, type="InnerProduct", bottom=[found.input], top=[name]
            )
            layer.inner_product_param.num_output = len(found.rows)
            layers.add(name=prob, type="Softmax", bottom=[name], top=[prob])
            self.weights[name] = [found.rows, np.asarray(found.bias)]
            tables[CLASSIFIER] = Table(name, found.input, "dot", bias=1)
        if found := self.tables.get(CENTERS):
            self.weights[name := free_name(layers, CENTERS)] = [found.rows]
            tables[CENTERS] = Table(name, found.input, "distance")
        return tables

    @property
    def _blobs(self) -> list[str]:
        return [self.feature, *(table.input for table in self.tables.values())]

    def _filled(self, source: Path) -> Any:
        try:
            net = filled_net(loading.up_to(self.net, self._blobs), self.weights, source)
        except (Error, caffe.Error) as error:
            raise Error(f"{error}, for images of {self.format}") from error
        for table in self.tables.values():
            if math.prod(net.blobs[table.input].shape[1:]) != table.rows.shape[1]:
                raise Error(f"{table.layer}'s rows do not fit the blob {table.input}")
        with loading.caffe_log():
            net.share_memory(keep=self._blobs)
        return net

    def _check(self, net: Any, run: Run, file: Path) -> None:
        """Each image must get the source's result, alone and among others."""
        pixels = synthetic_pixels(run.format)
        expected = self.source(self.standardization(pixels))
        inputs = (pixels - np.reshape(run.mean, (-1, 1, 1))) * run.scale
        for count in (len(pixels), 1):
            try:
                found = loading.forward(net, run.input, inputs[:count], self._blobs)
            except caffe.Error as error:
                raise Error(f"{file} works for one batch size only: {error}") from error
            ours = {"feature": found[run.feature]}
            if CLASSIFIER in expected:
                table = self.tables[CLASSIFIER]
                ours[CLASSIFIER] = found[table.input] @ table.rows.T + table.bias
            for name, values in ours.items():
                self._compare(name, values, expected[name][:count], file)

    def _compare(self, name: str, ours: Floats, theirs: Floats, file: Path) -> None:
        if not np.isfinite(theirs).all():
            raise Error(f"{file} gives values that are not finite")
        gap = np.abs(ours - theirs).max() if ours.shape == theirs.shape else math.inf
        if not gap <= _TOLERANCE * np.abs(theirs).max():
            raise Error(
                f"the imported {name} would differ from that of {file} by {gap:.2g}, "
                f"in values of up to {np.abs(theirs).max():.2g}. Check --mean and "
                "--scale. An image's result must not be random or depend on the other "
                "images in its batch"
            )


def _with_history(run: Run, owner: Run | None, classes: Names | None) -> Run:
    """Keep what is known of the training data, from the run that the weights lie in."""
    seen = owner.seen() if owner else None
    if owner and seen:
        if owner.classes != run.classes:  # Its numbers now mean other classes.
            seen = Seen(seen.hashes, None, frozenset())
        seen.save(run.path / SEEN)
        # Images are known by their prepared pixels.
        known = owner.history_known and owner.format == run.format
        earlier = sorted(owner.trained_classes.difference(run.classes))
        return replace(run, history_known=known, earlier_classes=earlier)
    if dataset := dataset_of(classes):  # It tells what the numbers mean, and no image.
        none = np.zeros(1, np.uint64)
        Seen(none, None, dataset.source().numbering()).save(run.path / SEEN)
    return run


def image_format(
    channels: int,
    size: Size,
    resize: Size | None,
    fit: str,
    detector: PathLike | None,
    **more: Any,
) -> ImageFormat:
    width, height = (size, size) if isinstance(size, int) else size
    before = (resize, resize) if isinstance(resize, int) else resize
    if before and tuple(before) != (width, height):
        more |= {"resize_width": before[0], "resize_height": before[1]}
    return with_fit(ImageFormat(channels, height, width, **more), fit, detector)


def synthetic_pixels(format: ImageFormat) -> NDArray[Any]:
    """Noisy blocks. Pure noise is so unlike a photo that some nets overflow on it."""
    random = np.random.default_rng(0)
    channels, height, width = format.shape
    blocks = random.integers(40, 200, (CHECKED_IMAGES, channels, 8, 8))
    large = blocks[:, :, np.arange(height) * 8 // height]
    large = large[..., np.arange(width) * 8 // width]
    return np.asarray(large + random.integers(0, 16, large.shape))
