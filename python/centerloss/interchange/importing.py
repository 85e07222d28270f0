"""`import`: a run from someone's prototxt and caffemodel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe import _caffe
from caffe.proto import caffe_pb2
from centerloss.data.dataset import MARKER as DATASET
from centerloss.data.dataset import Dataset
from centerloss.data.images import ImageFormat
from centerloss.data.readers.tables import numbered_lines
from centerloss.errors import Error
from centerloss.files import PathLike, check_output, replacing
from centerloss.inference.model import Model
from centerloss.interchange.foreign import Found, find_centers, find_classifiers
from centerloss.nets import loading
from centerloss.nets.filling import filled_net
from centerloss.nets.weights import Weights, read_weights
from centerloss.report import log
from centerloss.run import CENTERS, CLASSIFIER, KIND, Run, Table

Names = PathLike | Sequence[str]


def import_model(
    prototxt: PathLike,
    caffemodel: PathLike,
    out: PathLike,
    *,
    feature: str,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    scale: float | None = None,
    rgb: bool = False,
    fit: str = "stretch",
    classes: Names | None = None,
    overwrite: bool = False,
) -> Model:
    """Make the run `out` from a deploy or training net and its weights.

    The net's input is (pixels - `mean`) * `scale`, with pixels from 0 to 255 in the
    order B, G, R unless `rgb`. What is not given is taken from the prototxt.
    """
    prototxt, caffemodel, out = Path(prototxt), Path(caffemodel), Path(out)
    inputs = [prototxt, caffemodel]
    check_output(out, KIND, overwrite, inputs)
    weights = read_weights(caffemodel)
    with loading.caffe_log():
        net, training = (
            caffe_pb2.NetParameter.FromString(_caffe.read_net(prototxt, phase))
            for phase in (caffe.TEST, caffe.TRAIN)
        )
    blobs = list(dict.fromkeys(top for layer in net.layer for top in layer.top))
    if feature not in blobs:
        raise Error(
            f"{prototxt} has no blob {feature!r}; its last are {', '.join(blobs[-10:])}"
        )
    centers = find_centers(training.layer, caffemodel, weights)
    found = {
        CLASSIFIER: _choose(find_classifiers(net, weights), feature, blobs),
        CENTERS: _choose(centers, feature, blobs),
    }
    tables = {name: table for name, table in found.items() if table}
    names = _class_names(classes, tables, prototxt)

    deploy = loading.up_to(net, [feature, *(table.input for table in tables.values())])
    source, image = _image_source(deploy, prototxt)
    format = replace(_format(deploy, source, weights, size), fit=fit)
    means, scale = _standardization(source, format, mean, scale)
    deploy.layer.remove(source)
    data = _put_input(deploy, image, format, rgb)
    stored = _add_tables(deploy, tables, weights)

    with replacing(out, KIND, overwrite, inputs) as stage, loading.device(False):
        loading.write_prototxt(stage / "deploy.prototxt", deploy)
        if CENTERS in tables:  # In the caffemodel alone, as in a trained run.
            layer = deploy.layer.add(name=stored[CENTERS].layer, type="Parameter")
            layer.top.append(layer.name)
            layer.parameter_param.shape.dim.extend(tables[CENTERS].rows.shape)
        try:
            filled = filled_net(deploy, weights, caffemodel)
        except Error as error:
            raise Error(f"{error}, for images of {format}") from error
        for table in tables.values():
            if math.prod(filled.blobs[table.input].shape[1:]) != table.rows.shape[1]:
                raise Error(f"{table.layer}'s rows do not fit the blob {table.input}")
        loading.save_weights(filled, stage / "model.caffemodel")
        means = means[::-1] if rgb else means
        Run(stage, names, format, means, scale, data, feature, stored).save()
    held = ", ".join(f"{name} from {table.layer}" for name, table in tables.items())
    log.info(
        "%s: %s; mean %s, scale %g; %s", out, format, means, scale, held or "no classes"
    )
    return Model(out)


def _choose(tables: list[Found], feature: str, blobs: list[str]) -> Found | None:
    """Of several heads, the one on the feature, or else the last."""
    usable = [table for table in tables if table.input in blobs]
    usable.sort(key=lambda table: table.input == feature)
    return usable[-1] if usable else None


def _class_names(given: Names | None, tables: dict[str, Found], net: Path) -> list[str]:
    counts = {len(table.rows) for table in tables.values()}
    if len(counts) > 1:
        sizes = " and ".join(f"{t.layer} {len(t.rows):,}" for t in tables.values())
        raise Error(f"the classes do not agree ({sizes}); take one out of {net}")
    count = max(counts, default=0)
    if given is None:
        return list(map(str, range(count)))
    if not isinstance(given, str) and isinstance(given, Sequence):
        names = list(map(str, given))
    elif Path(given, DATASET).is_file():
        names = Dataset.open(given).classes
    else:
        with open(given, "rb") as file:
            names = [line for _, line in numbered_lines(file, given)]
    if len(names) != count or len(set(names)) != count:
        raise Error(
            f"the net has {count:,} classes, and --classes has {len(set(names)):,} "
            f"different names in {len(names):,}; give one for each label, in order"
        )
    return names


def _image_source(deploy: Any, prototxt: Path) -> tuple[Any, str]:
    """The layer and the blob that the images come from."""
    read = {name for layer in deploy.layer for name in layer.bottom}
    sources = [
        (layer, top)
        for layer in deploy.layer
        for top in layer.top
        if not layer.bottom and layer.type != "Parameter" and top in read
    ]
    if len(sources) != 1:
        raise Error(
            f"in {prototxt} the feature needs the inputs "
            f"{[top for _, top in sources]}; name a blob that needs the image alone"
        )
    return sources[0]


def _format(
    deploy: Any, source: Any, weights: Weights, size: int | tuple[int, int] | None
) -> ImageFormat:
    listed, crop = source.image_data_param, source.transform_param.crop_size
    height, width = crop or listed.new_height, crop or listed.new_width
    if source.input_param.shape:
        shape = list(source.input_param.shape[0].dim)
        channels, height, width = shape[1:] if len(shape) == 4 else (0, 0, 0)
    else:
        first: Any = next((x for x in deploy.layer if x.type == "Convolution"), None)
        filters = weights.get(first.name) if first else None
        channels = filters[0].shape[1] * first.convolution_param.group if filters else 0
    if channels not in (1, 3):
        raise Error(
            f"layer {source.name} does not say that it gives grey or colour images; "
            "put an Input layer of (1, 1 or 3, height, width) in its place"
        )
    if size is not None:
        width, height = (size, size) if isinstance(size, int) else size
    elif not (height and width):
        raise Error(f"layer {source.name} does not say the images' size; pass --size")
    return ImageFormat(channels, height, width)


def _standardization(
    source: Any,
    format: ImageFormat,
    mean: float | Sequence[float] | None,
    scale: float | None,
) -> tuple[list[float], float]:
    """A guess would give plausible, wrong features, so none is made."""
    if source.type in ("Data", "ImageData", "Batch"):
        told = source.batch_param if source.type == "Batch" else source.transform_param
        if mean is None and not getattr(told, "mean_file", ""):
            mean = list(told.mean_value) or 0
        scale = told.scale if scale is None else scale
    if mean is None or scale is None:
        raise Error(
            "the prototxt does not say how pixels were standardized. Pass --mean and "
            "--scale, such that the net's input is (pixel - mean) * scale, with pixels "
            "from 0 to 255"
        )
    means = np.ravel(mean).astype(float)
    if len(means) not in (1, format.channels) or not np.isfinite(means).all():
        raise Error(f"mean is {mean}; give one number, or one for each channel")
    if not 0 < abs(scale) < math.inf:
        raise Error(f"scale is {scale}; give a number other than 0")
    return np.broadcast_to(means, format.channels).tolist(), float(scale)


def _put_input(deploy: Any, image: str, format: ImageFormat, rgb: bool) -> str:
    """Start the net with an Input of B, G, R, and name its blob."""
    planes = [f"{image}_{colour}" for colour in "bgr"]
    data = f"{image}_bgr" if rgb and format.channels == 3 else image
    layer, shape = caffe_pb2.LayerParameter, {"shape": [{"dim": [1, *format.shape]}]}
    first = [layer(name=data, type="Input", top=[data], input_param=shape)]
    if data != image:
        first.append(layer(name=planes[0], type="Slice", bottom=[data], top=planes))
        first.append(layer(name=image, type="Concat", bottom=planes[::-1], top=[image]))
    for index, added in enumerate(first):
        deploy.layer.insert(index, added)
    return data


def _add_tables(
    deploy: Any, tables: dict[str, Found], weights: Weights
) -> dict[str, Table]:
    """Put the tables into `weights`, and the classifier at the end of `deploy`."""
    taken = {name for layer in deploy.layer for name in (layer.name, *layer.top)}

    def free(name: str) -> str:
        return free(f"{name}_") if name in taken else name

    stored = {}
    if found := tables.get(CLASSIFIER):
        name, prob = free(CLASSIFIER), free("prob")
        layer = deploy.layer.add(
            name=name, type="InnerProduct", bottom=[found.input], top=[name]
        )
        layer.inner_product_param.num_output = len(found.rows)
        deploy.layer.add(name=prob, type="Softmax", bottom=[name], top=[prob])
        weights[name] = [found.rows, np.asarray(found.bias)]
        stored[CLASSIFIER] = Table(name, found.input, "dot", bias=1)
    if found := tables.get(CENTERS):
        weights[name := free(CENTERS)] = [found.rows]
        stored[CENTERS] = Table(name, found.input, "distance")
    return stored
