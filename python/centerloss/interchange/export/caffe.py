"""A deploy net and weights of stock layers, for Caffe 1.0."""

from pathlib import Path

from caffe.proto import caffe_pb2
from centerloss.inference.model import Model
from centerloss.interchange.export.stock import NotStock, Shapes, stock_layers
from centerloss.nets import loading
from centerloss.nets.filling import filled_net
from centerloss.nets.plain import plain
from centerloss.report import log


def write_caffe(model: Model, shapes: Shapes, folder: Path) -> None:
    deploy = model.run.deploy()
    proto, weights = caffe_pb2.NetParameter(name=deploy.name), {}
    try:
        for original in deploy.layer:
            layer, blobs = plain(original, model.layer_weights.get(original.name, []))
            weights[layer.name] = blobs
            proto.layer.extend(stock_layers(layer, shapes))
    except NotStock as error:
        (layer,) = error.args
        log.info(
            "only the Caffe files are left out: Caffe 1.0 cannot compute layer %s (%s)",
            *(layer.name, layer.type),
        )
        return
    loading.write_prototxt(folder / "deploy.prototxt", proto)
    net = filled_net(proto, weights, model.weights)
    loading.save_weights(net, folder / "model.caffemodel")
