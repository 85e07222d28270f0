"""`import`: a run from someone's prototxt and caffemodel."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe import _caffe
from caffe.proto import caffe_pb2
from centerloss.errors import Error
from centerloss.files import PathLike, check_output
from centerloss.inference.model import Model
from centerloss.interchange.class_names import Names
from centerloss.interchange.foreign import find_centers, find_classifiers
from centerloss.interchange.imported import (
    CHECKED_IMAGES,
    ClassRows,
    Floats,
    Imported,
    Size,
    image_format,
)
from centerloss.interchange.standardization import Numbers, Standardization, read_mean
from centerloss.nets import loading
from centerloss.nets.batching import in_batches
from centerloss.nets.filling import filled_net
from centerloss.nets.layers import input_layer
from centerloss.nets.weights import Weights, read_weights
from centerloss.run import CENTERS, CLASSIFIER, KIND

_CAFFES_READERS = ("Data", "ImageData")


def import_model(
    prototxt: PathLike,
    caffemodel: PathLike,
    out: PathLike,
    *,
    feature: str,
    size: Size | None = None,
    resize: Size | None = None,
    mean: Numbers | PathLike | None = None,
    scale: Numbers | None = None,
    rgb: bool = False,
    fit: str = "stretch",
    detector: PathLike | None = None,
    resample: str | None = None,
    classes: Names | None = None,
    overwrite: bool = False,
) -> Model:
    """Make the run `out` from a deploy or training net and its weights.

    The net's input is (pixels - `mean`) * `scale`, with pixels from 0 to 255 in the
    order B, G, R unless `rgb`. `mean` may name a mean image. With `resize`, images are
    brought to that size, and their middle is cut out. What is not given is taken from
    the prototxt.
    """
    prototxt, caffemodel, out = Path(prototxt), Path(caffemodel), Path(out)
    check_output(out, KIND, overwrite, [prototxt, caffemodel])
    weights = read_weights(caffemodel)
    with loading.caffe_log():
        net, training = (
            caffe_pb2.NetParameter.FromString(_caffe.read_net(prototxt, phase))
            for phase in (caffe.TEST, caffe.TRAIN)
        )
    if net.layer and net.layer[0].bottom and not training.layer[0].bottom:
        net.layer.insert(0, training.layer[0])  # Only the TRAIN phase has images.
    blobs = list(dict.fromkeys(top for layer in net.layer for top in layer.top))
    if feature not in blobs:
        raise Error(
            f"{prototxt} has no blob {feature!r}; its last are {', '.join(blobs[-10:])}"
        )
    classifiers = find_classifiers(net, weights)
    centers = find_centers(training.layer, caffemodel, weights)
    found = {
        CLASSIFIER: _choose(classifiers.values(), feature, blobs),
        CENTERS: _choose(centers, feature, blobs),
    }
    tables = {name: table for name, table in found.items() if table}
    if len({len(table.rows) for table in tables.values()}) > 1:
        sizes = " and ".join(f"{t.layer} {len(t.rows):,}" for t in tables.values())
        raise Error(f"the classes do not agree ({sizes}); take one out of {prototxt}")

    needed = [feature, *(table.input for table in tables.values())]
    reader, image = _image_source(loading.up_to(net, needed), prototxt)
    for layer in [x for x in net.layer if not x.bottom and x.type != "Parameter"]:
        net.layer.remove(layer)
    mean, scale = _mean_and_scale(reader, prototxt, mean, scale)
    caffes = "opencv" if reader.type in _CAFFES_READERS else "bilinear"
    shape = _shape(net, reader, weights, size, resize, mean)
    format = image_format(*shape, fit, detector, resample=resample or caffes)
    standardization = Standardization.of(mean, scale, rgb, format)

    checked = {"feature": feature}
    for scores, table in classifiers.items():
        alone = _inputs(loading.up_to(net, [scores])) == [image]
        if alone and table is found[CLASSIFIER]:
            checked[CLASSIFIER] = scores
    original = loading.up_to(net, [*needed, *checked.values()])
    _use_stored_statistics(original, weights)
    deploy = loading.up_to(original, needed)
    batch = _free_batch(deploy, _batch_size(reader))
    original.layer.insert(0, input_layer(image, format.shape, batch))
    source = _runner(original, weights, caffemodel, checked)
    imported = Imported(
        deploy,
        dict(weights),  # `source` keeps them as they are.
        image,
        feature,
        format,
        standardization,
        source,
        tables,
        classes,
    )
    return imported.save(out, overwrite, [prototxt, caffemodel])


def _choose(
    tables: Iterable[ClassRows], feature: str, blobs: list[str]
) -> ClassRows | None:
    """Of several heads, the one on the feature, or else the last."""
    usable = [table for table in tables if table.input in blobs]
    usable.sort(key=lambda table: table.input == feature)
    return usable[-1] if usable else None


def _inputs(net: Any) -> list[str]:
    """The blobs that `net` reads and does not compute."""
    made: set[str] = set()
    inputs: dict[str, None] = {}
    for layer in net.layer:
        inputs |= dict.fromkeys(name for name in layer.bottom if name not in made)
        if layer.bottom or layer.type == "Parameter":
            made.update(layer.top)
    return list(inputs)


def _image_source(net: Any, prototxt: Path) -> tuple[Any, str]:
    """The layer and the blob that the images come from."""
    inputs = _inputs(net)
    readers = [x for x in net.layer if not x.bottom and set(inputs) & set(x.top)]
    if len(inputs) != 1 or len(readers) != 1:
        raise Error(
            f"in {prototxt} the feature needs the inputs {inputs}; name a blob that "
            "needs the image alone, which an Input or a data layer gives"
        )
    reader = readers[0]
    if len(shapes := reader.input_param.shape) > 1:
        shapes[0].CopyFrom(deepcopy(shapes[list(reader.top).index(inputs[0])]))
    return reader, inputs[0]


def _mean_and_scale(
    reader: Any, prototxt: Path, mean: Numbers | PathLike | None, scale: Numbers | None
) -> tuple[Numbers, Numbers]:
    """A guess would give plausible, wrong features, so none is made."""
    if reader.type in (*_CAFFES_READERS, "Batch"):
        told = reader.batch_param if reader.type == "Batch" else reader.transform_param
        scale = told.scale if scale is None else scale
        if mean is None and (name := getattr(told, "mean_file", "")):
            # Caffe looks from the working directory; a download has it beside the net.
            places = Path(name), prototxt.with_name(Path(name).name)
            if (mean := next(filter(Path.is_file, places), None)) is None:
                raise Error(
                    f"{prototxt} names the mean_file {name}, which is not there or "
                    "beside it; pass --mean FILE"
                )
        elif mean is None:
            mean = list(told.mean_value) or 0
    if mean is None or scale is None:
        raise Error(
            "the prototxt does not say how pixels were standardized. Pass --mean and "
            "--scale, such that the net's input is (pixel - mean) * scale, with pixels "
            "from 0 to 255"
        )
    return read_mean(mean), scale


def _shape(
    net: Any,
    reader: Any,
    weights: Weights,
    size: Size | None,
    resize: Size | None,
    mean: Numbers,
) -> tuple[int, Size, Size | None]:
    """The images' channels, their size, and their size before any crop."""
    listed, crop = reader.image_data_param, reader.transform_param.crop_size
    stored: Size | None = None
    if reader.input_param.shape:
        dims = list(reader.input_param.shape[0].dim)
        channels, height, width = dims[1:] if len(dims) == 4 else (0, 0, 0)
        size = (width, height) if size is None else size
    elif reader.type == "ImageData":
        channels = 3 if listed.is_color else 1
    else:
        first: Any = next((x for x in net.layer if x.type == "Convolution"), None)
        filters = weights.get(first.name) if first else None
        channels = filters[0].shape[1] * first.convolution_param.group if filters else 0
    if channels not in (1, 3):
        raise Error(
            f"layer {reader.name} does not say that it gives grey or colour images; "
            "put an Input layer of (1, 1 or 3, height, width) in its place"
        )
    if listed.new_height:
        stored = listed.new_width, listed.new_height
    elif reader.type in _CAFFES_READERS and np.ndim(mean) == 3:
        stored = np.shape(mean)[2], np.shape(mean)[1]
    if crop and not (resize := resize or stored):
        raise Error(
            f"layer {reader.name} has a crop_size of {crop}, and does not say how "
            "large its images were before the crop; pass that size as --resize"
        )
    if (size := (crop or stored) if size is None else size) is None:
        raise Error(f"layer {reader.name} does not say the images' size; pass --size")
    return channels, size, resize


def _use_stored_statistics(net: Any, weights: Weights) -> None:
    """Training nets often say `use_global_stats: false` for both phases."""
    for layer in net.layer:
        settings, stored = layer.batch_norm_param, weights.get(layer.name, [])
        if settings.HasField("use_global_stats") and not settings.use_global_stats:
            settings.ClearField("use_global_stats")
            if stored and not stored[-1].any():
                raise Error(
                    f"layer {layer.name} has `use_global_stats: false` and no stored "
                    "statistics, so an image's feature would depend on its batch"
                )


def _batch_size(reader: Any) -> int:
    if reader.input_param.shape:
        return int(reader.input_param.shape[0].dim[0])
    settings = (value for _, value in reader.ListFields())
    return max(1, *(getattr(each, "batch_size", 0) for each in settings))


def _free_batch(net: Any, batch: int) -> int:
    """Rewrite the layers that spell out the batch size. Returns a size to check at."""
    reshapes = [
        x for x in net.layer if x.type == "Reshape" and not x.reshape_param.axis
    ]
    reshapes = [x for x in reshapes if x.reshape_param.shape.dim[:1] == [batch]]
    slices = [
        layer.slice_param
        for layer in net.layer
        if (points := list(layer.slice_param.slice_point))
        and not (layer.slice_param.axis and layer.slice_param.slice_dim)
        and points == list(range(batch, batch * len(layer.top), batch))
    ]
    for layer in reshapes:
        layer.reshape_param.shape.dim[0] = 0
    for settings in slices:
        settings.ClearField("slice_point")
    return batch if reshapes or slices else CHECKED_IMAGES


def _runner(
    proto: Any, weights: Weights, caffemodel: Path, blobs: Mapping[str, str]
) -> Callable[[Floats], dict[str, Floats]]:
    """The net as it was written, at the batch size that its Input has."""

    def run(inputs: Floats) -> dict[str, Floats]:
        net, image = filled_net(proto, weights, caffemodel), proto.layer[0].top[0]
        found = in_batches(
            lambda batch: loading.forward(net, image, batch, blobs.values()),
            inputs,
            net.blobs[image].shape[0],
        )
        return {name: found[blob] for name, blob in blobs.items()}

    return run
