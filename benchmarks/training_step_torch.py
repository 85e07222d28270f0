"""A Caffe net and its SGD solver, rebuilt from PyTorch's own modules."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from caffe.proto import caffe_pb2

Weights = dict[str, list[NDArray[Any]]]  # Each layer's blobs, by its name.


class CenterLoss(nn.Module):
    """The quickest eager form: gather the centers, and move only those."""

    centers: Tensor

    def __init__(self, centers: Tensor, alpha: float, weight: float) -> None:
        super().__init__()
        self.register_buffer("centers", centers)
        self.alpha, self.weight = alpha, weight

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        residuals = features.float() - self.centers[labels]
        rates = self.alpha / (1 + (labels[:, None] == labels).sum(1, keepdim=True))
        self.centers.index_add_(0, labels, residuals.detach() * rates)
        return self.weight / 2 / len(labels) * residuals.square().sum()


def _shuffle(images: Tensor, groups: int) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # The form that ONNX has operators for.
        count, channels, *size = images.shape
        dealt = images.view(count, groups, channels // groups, *size).transpose(1, 2)
        return dealt.reshape(images.shape)
    return functional.channel_shuffle(images, groups)


def _module(layer: Any, blobs: list[Tensor]) -> Callable[..., Tensor]:
    in_place = layer.bottom == layer.top
    match layer.type:
        case "Convolution":
            conv = layer.convolution_param
            outputs, inputs, *kernel = blobs[0].shape
            return nn.Conv2d(
                inputs * conv.group,
                outputs,
                (kernel[0], kernel[1]),
                stride=(*conv.stride, 1)[0],
                padding=(*conv.pad, 0)[0],
                dilation=(*conv.dilation, 1)[0],
                groups=conv.group,
                bias=conv.bias_term,
            )
        case "InnerProduct":
            outputs, inputs = blobs[0].shape
            return nn.Sequential(
                nn.Flatten(), nn.Linear(inputs, outputs, bias=len(blobs) > 1)
            )
        case "BatchNorm":
            norm = nn.BatchNorm2d(len(blobs[0]), eps=layer.batch_norm_param.eps)
            if blobs[2]:
                norm.running_mean, norm.running_var = (b / blobs[2] for b in blobs[:2])
            return norm
        case "ShuffleChannel":
            return partial(_shuffle, groups=layer.shuffle_channel_param.group)
        case "Concat":
            return lambda *parts: torch.cat(parts, 1)
        case "ReLU" if not layer.relu_param.negative_slope:
            return nn.ReLU(inplace=in_place)
        case "PReLU":
            return nn.PReLU(blobs[0].numel())
        case "Pooling":
            pool = layer.pooling_param
            if pool.pool == pool.AVE and pool.global_pooling:
                return nn.AdaptiveAvgPool2d(1)
            kind = nn.MaxPool2d if pool.pool == pool.MAX else nn.AvgPool2d
            ceil = pool.round_mode == pool.CEIL
            return kind(pool.kernel_size, pool.stride, pool.pad, ceil_mode=ceil)
        case "Eltwise" if layer.eltwise_param.operation == layer.eltwise_param.SUM:
            return torch.add
        case "Flatten":
            return nn.Flatten()
        case "SoftmaxWithLoss":
            return functional.cross_entropy
        case "CenterLoss":
            weight = (*layer.loss_weight, 1)[0]
            return CenterLoss(blobs[0], layer.center_loss_param.alpha, weight)
    raise ValueError(f"layer {layer.name}: this {layer.type} has no PyTorch twin here")


class Twin(nn.Module):
    """Returns the sum of the losses of Caffe's message `net`, or else its last top."""

    def __init__(self, net: Any, weights: Weights) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Tensor], list[str], str]] = []
        self.losses = [layer.top[0] for layer in net.layer if "Loss" in layer.type]
        self.learned: dict[str, nn.Module] = {}
        self.held = nn.ModuleList()
        for before, layer in pairwise(net.layer):
            blobs = [torch.tensor(blob) for blob in weights.get(layer.name, [])]
            if (before.type, layer.type) == ("BatchNorm", "Scale"):  # One module there.
                module, bottoms, _ = self.steps.pop()
            else:
                module, bottoms = _module(layer, blobs), list(layer.bottom)
            self.steps.append((module, bottoms, layer.top[0]))
            if not isinstance(module, nn.Module) or layer.type == "BatchNorm":
                continue
            self.held.append(module)
            self.learned[layer.name] = module
            for parameter, blob in zip(module.parameters(), blobs, strict=False):
                parameter.data.copy_(blob)
        self.last_use = {n: i for i, step in enumerate(self.steps) for n in step[1]}

    def forward(self, *inputs: Tensor) -> Tensor:
        blobs = dict(zip(("data", "label"), inputs, strict=False))
        for i, (module, bottoms, top) in enumerate(self.steps):
            result = module(*[blobs[name] for name in bottoms])
            for name in bottoms:  # As a forward() written out would let go of them.
                if self.last_use[name] == i:
                    del blobs[name]
            blobs[top] = result
        if not self.losses:
            return result
        return torch.stack([blobs[name] for name in self.losses]).sum()


class Headed(nn.Module):
    """A backbone that takes R, G, B, before the last three layers of `net`."""

    def __init__(self, backbone: nn.Module, net: Any, weights: Weights) -> None:
        super().__init__()
        head = caffe_pb2.NetParameter(layer=[net.layer[0], *net.layer[-3:]])
        head.layer[1].bottom[0] = head.layer[3].bottom[0] = "data"
        self.backbone, self.head = backbone.train(), Twin(head, weights)
        self.learned = self.head.learned

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self.head(self.backbone(images), labels)
        return loss


class TorchSolver:
    """`net` and `solver` are Caffe's messages; `weights` are the starting values.

    `backbone` is a saved module that stands for all of `net` but its head.
    """

    def __init__(
        self,
        net: Any,
        solver: Any,
        weights: Weights,
        device: str,
        channels_last: bool,
        compiled: bool = False,
        graphed: bool = False,
        backbone: Path | None = None,
    ) -> None:
        self.graph = torch.cuda.CUDAGraph() if graphed else None
        self.steps = 0
        self.device = device
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.bfloat = solver.precision == caffe_pb2.BFLOAT16
        groups = defaultdict(list)
        self.twin: Twin | Headed
        if backbone:
            self.twin = Headed(torch.load(backbone, weights_only=False), net, weights)
            groups[1, 1] = list(self.twin.backbone.parameters())
        else:
            self.twin = Twin(net, weights)
        self.twin.to(device, memory_format=self.format)  # type: ignore[call-overload]
        # On a GPU, this mode replays CUDA graphs.
        mode = "reduce-overhead" if device == "cuda" else "default"
        self.loss = torch.compile(self.twin, mode=mode, disable=not compiled)
        for layer in net.layer:
            module = self.twin.learned.get(layer.name)
            for i, parameter in enumerate(module.parameters() if module else ()):
                spec = layer.param[i] if i < len(layer.param) else None
                key = (spec.lr_mult, spec.decay_mult) if spec else (1, 1)
                groups[key].append(parameter)
        self.optimizer = torch.optim.SGD(
            [
                {
                    "params": parameters,
                    "lr": solver.base_lr * rate,
                    "weight_decay": solver.weight_decay * decay,
                }
                for (rate, decay), parameters in groups.items()
            ],
            momentum=solver.momentum,
            fused=True,
        )

    def feed(self, images: NDArray[Any], labels: NDArray[Any]) -> None:
        if isinstance(self.twin, Headed):
            images = images[:, ::-1].copy()
        self.inputs = (
            torch.tensor(images).to(self.device, memory_format=self.format),
            torch.tensor(labels, dtype=torch.long, device=self.device),
        )

    def _step(self) -> Tensor:
        self.optimizer.zero_grad()
        cache = self.graph is None  # A capture cannot keep autocast's copies.
        with torch.autocast(self.device, torch.bfloat16, self.bfloat, cache):
            loss = self.loss(*self.inputs)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def step(self) -> float:
        self.steps += 1
        if self.graph is None:
            return float(self._step())
        if self.steps < 3:  # PyTorch asks for a warm-up on a stream of its own.
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                return float(self._step())
        if self.steps == 3:
            with torch.cuda.graph(self.graph):
                self.replayed_loss = self._step()
        self.graph.replay()
        return float(self.replayed_loss)
