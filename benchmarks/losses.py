"""Time a solver step with each loss beside the same net with pytorch-metric-learning's.

Both start from the same weights, must agree on the first losses, and take turns.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from layer_step import MEMORY_SETTINGS
from numpy.typing import NDArray
from pytorch_metric_learning import losses, miners, reducers  # type: ignore[import-untyped]
from training_step_torch import TorchSolver

import caffe
from caffe import layers as L
from caffe.proto import caffe_pb2
from centerloss.data.images import ImageFormat
from centerloss.nets.body import build_body
from centerloss.nets.head import add_joint_head
from centerloss.nets.loading import as_file
from centerloss.objectives.base import XAVIER
from centerloss.recipe import Recipe

Name = TypeVar("Name")
LOSSES = ["softmax", "cosface", "arcface", "triplet", "contrastive"]
SMOOTHING = 0.1
# A batch's shape, the values of a feature and the classes. A batch of vectors gets one
# thin layer, so that the time is that of the loss.
NETS = {
    "convnet": ((128, 1, 28, 28), 128, 964),
    "re-ID head": ((64, 16), 2048, 751),
    "face head": ((512, 16), 512, 10572),
}


def set_up(gpu: bool) -> None:
    if not MEMORY_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MEMORY_SETTINGS)
    caffe.log_to_file(os.devnull)
    if gpu:
        caffe.set_mode_gpu()


def net_on_input(shape: tuple[int, ...]) -> Any:
    net: Any = caffe.NetSpec()
    shapes = [{"dim": list(shape)}, {"dim": [shape[0]]}]
    net.data, net.label = L.Input(shape=shapes, ntop=2)
    return net


class CaffeStep:
    def __init__(self, net: Any, loss: str, gpu: bool, rate: float = 1e-3) -> None:
        self.settings = settings = caffe_pb2.SolverParameter(
            net_param=net, base_lr=rate, momentum=0.9, weight_decay=5e-4, random_seed=1
        )
        settings.lr_policy = "fixed"
        settings.solver_mode = settings.GPU if gpu else settings.CPU
        with as_file(settings) as path:
            self.solver = caffe.get_solver(path)
        self.net, self.loss = self.solver.net, loss

    def step(self, x: NDArray[Any], labels: NDArray[Any]) -> float:
        self.net.blobs["data"].data[...] = x
        self.net.blobs["label"].data[...] = labels
        self.solver.step(1)
        return float(self.net.blobs[self.loss].read())


def take_turns(steps: dict[Name, Callable[[], float]]) -> dict[Name, float]:
    """The median milliseconds of each step. Its loss makes a GPU finish it."""
    times: dict[Name, list[float]] = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            step()  # Meanwhile the last one's threads stop spinning.
            start, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < 0.1:
                step()
                count += 1
            times[name].append(seconds / count * 1000)
    return {name: statistics.median(found) for name, found in times.items()}


def peer_loss(loss: str, tables: list[NDArray[Any]], device: str) -> tuple[Any, Any]:
    """A function of features and labels, and the module with its parameters."""
    if loss == "contrastive":
        module = losses.ContrastiveLoss()
        return module, module
    if loss == "triplet":
        module = losses.TripletMarginLoss(0.2, reducer=reducers.MeanReducer())
        mine = miners.BatchHardMiner()
        return lambda x, y: module(x, y, mine(x, y)), module
    rows, *bias = (torch.tensor(table, device=device) for table in tables)
    classes, dim = rows.shape
    if loss == "softmax":
        module = torch.nn.Linear(dim, classes)
        module.weight.data, module.bias.data = rows, bias[0]
        entropy = torch.nn.CrossEntropyLoss(label_smoothing=SMOOTHING)
        return lambda x, y: entropy(module(x), y), module
    if loss == "cosface":
        module = losses.CosFaceLoss(classes, dim, margin=0.35, scale=30)
    else:
        module = losses.ArcFaceLoss(classes, dim, margin=np.degrees(0.25), scale=30)
    module.W.data = rows.T.contiguous()
    return module, module


def measure(name: str, loss: str, gpu: bool) -> dict[str, float]:
    shape, dim, classes = NETS[name]
    net = net_on_input(shape)
    net.feature = L.InnerProduct(net.data, num_output=dim, weight_filler=XAVIER)
    backbone = net.to_proto()
    if name == "convnet":
        del backbone.layer[1:]
        backbone.layer.extend(build_body(Recipe(), ImageFormat(1, 28, 28)).layers)
    smoothing = SMOOTHING * (loss == "softmax")
    add_joint_head(net, net.feature, net.label, classes, loss=loss, smoothing=smoothing)
    whole = caffe_pb2.NetParameter(layer=[*backbone.layer, *net.to_proto().layer[2:]])
    ours = CaffeStep(whole, f"{loss}_loss", gpu)
    ours.net.share_memory()
    weights = {k: [b.read().copy() for b in v] for k, v in ours.net.params.items()}

    device = "cuda" if gpu else "cpu"
    peer = TorchSolver(backbone, ours.settings, weights, device, len(shape) == 4)
    function, module = peer_loss(loss, weights.get("classifier", []), device)

    def with_head(x: torch.Tensor, y: torch.Tensor) -> Any:
        return function(peer.twin(x), y)

    peer.loss = with_head
    if parameters := list(module.parameters()):
        like = peer.optimizer.param_groups[0]
        peer.optimizer.add_param_group({**like, "params": parameters})

    random = np.random.default_rng(0)
    x = random.standard_normal(shape, dtype=np.float32)
    labels = random.choice(classes, shape[0] // 4, replace=False).repeat(4)
    peer.feed(x, labels)
    steps: dict[str, Callable[[], float]] = {
        "ours": partial(ours.step, x, labels),
        "peer": peer.step,
    }
    found = [[step() for _ in range(3)] for step in steps.values()]
    if not np.allclose(found[0], found[1], rtol=1e-3):
        sys.exit(f"{name}, {loss}: the first losses differ: {found}")
    return take_turns(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    set_up(options.gpu)
    print("| Net | Loss | Caffe, ms | PyTorch, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name in options.nets:
        for loss in options.losses:
            ours, peer = measure(name, loss, options.gpu).values()
            cells = f"{ours:.2f} | {peer:.2f} | {peer / ours:.1f}"
            print(f"| {name} | {loss} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
