"""Time a fine-tuning step of timm's nets, imported, beside timm's own modules.

Ours is the net that `centerloss train` builds from the import, with its BatchNorm put
back. Both start from the same random weights, and must agree on the first loss.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import training_step_nets as nets
from training_step import Weights, batch, measure, parse, report

from centerloss.inference.model import Model
from centerloss.interchange.onnx_import import import_onnx
from centerloss.interchange.pretrained import export_module
from centerloss.nets.body import Body
from centerloss.nets.fine_tuning import with_batch_norm
from centerloss.nets.loading import write_prototxt

NAMES = ["mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny"]
CLASSES = 1000
MEAN, SCALE = 128, 1 / 64


def _timed_images(shape: nets.Shape) -> Any:
    return batch(nets.with_head(Body([], "data", "data"), shape, CLASSES))[0]


def imported(name: str, shape: nets.Shape, folder: Path) -> Model:
    """Also leaves net.onnx and the module, net.pt, in `folder`."""
    import timm
    import torch

    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=0)

    def keep_statistics(norm: Any, inputs: Any) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3), correction=0))

    # With the statistics of the timed batch, the export computes what training does.
    images = _timed_images(shape)
    with torch.no_grad(), ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.fill_(1)  # One of 0 would fold its filters away.
                hooks.enter_context(layer.register_forward_pre_hook(keep_statistics))
        module.eval()(torch.tensor(images).flip(1))
    torch.save(module, folder / "net.pt")
    export_module(module, shape[1:], path := folder / "net.onnx")
    return import_onnx(path, folder / "run", mean=MEAN, scale=SCALE, rgb=True)


def training_net(model: Model, shape: nets.Shape) -> tuple[Any, Weights]:
    _, *layers = model.run.backbone().layer
    for layer in layers:  # The benchmarks feed a blob named data.
        for names in (layer.bottom, layer.top):
            other = {"data": "rgb"} | {model.run.input: "data"}
            names[:] = [other.get(name, name) for name in names]
    body = Body(layers, "data", model.run.feature)
    body, weights = with_batch_norm(body, model.layer_weights, _timed_images(shape))
    return nets.with_head(body, shape, CLASSES), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NAMES, help="timm's names")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--save", type=Path, help="only write the prototxts here")
    options = parse(parser)
    shape = options.images, 3, options.size, options.size

    def run(name: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            net, weights = training_net(imported(name, shape, Path(folder)), shape)
            if options.save:
                write_prototxt(options.save / f"{name}.prototxt", net)
                return {}
            return measure(net, options, weights, Path(folder, "net.pt"))

    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        for name in options.nets:
            run(name)
    else:
        report(run, options)


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
