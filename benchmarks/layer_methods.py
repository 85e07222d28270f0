"""The ways of doing one center loss step that layer_step.py compares."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

ALPHA = 0.5
LOSS_WEIGHT = 0.01


@dataclass(frozen=True)
class Case:
    rows: int
    dim: int
    classes: int
    variant: str = ""
    """Empty, "double", "90% one class" or "NCHW" (images of 128 x 128)."""

    def __str__(self) -> str:
        return f"{self.rows}, {self.dim}, {self.classes} {self.variant}".strip()

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.variant == "double" else torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        if self.variant == "NCHW":
            return (self.rows // 128**2, self.dim, 128, 128)
        return (self.rows, self.dim)


@dataclass(frozen=True)
class Batch:
    features: Tensor
    labels: Tensor
    float_labels: Tensor


class Method(Protocol):
    def step(self, batch: Batch) -> None: ...
    def outputs(self) -> list[Tensor]:
        """The last loss and gradient, and the centers."""


class Caffe:
    """Solver::Step on a net of Input plus the layer."""

    def __init__(self, case: Case, device: str, library: Path) -> None:
        self._case = case
        self._library = lib = ctypes.CDLL(str(library))
        lib.create.restype = lib.output.restype = ctypes.c_void_p
        lib.step.argtypes = [ctypes.c_void_p] * 3
        solver = f"""base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"
            net_param {{ force_backward: true
              layer {{ name: "in" type: "Input" top: "x" top: "y" input_param {{
                shape {{ dim: {list(case.shape)} }} shape {{ dim: {case.rows} }} }} }}
              layer {{ name: "loss" type: "CenterLoss" bottom: "x" bottom: "y"
                top: "loss" loss_weight: {LOSS_WEIGHT} center_loss_param {{
                  num_output: {case.classes} alpha: {ALPHA} }} }} }}"""
        self._solver = ctypes.c_void_p(
            lib.create(solver.encode(), case.variant == "double", device == "cuda")
        )

    def __del__(self) -> None:
        self._library.destroy(self._solver)

    def step(self, batch: Batch) -> None:
        self._library.step(
            self._solver, batch.features.data_ptr(), batch.float_labels.data_ptr()
        )

    def outputs(self) -> list[Tensor]:
        case = self._case
        kind = ctypes.c_double if case.variant == "double" else ctypes.c_float
        shapes = [(1,), case.shape, (case.classes, case.dim)]
        pointers = [
            ctypes.cast(self._library.output(self._solver, i), ctypes.POINTER(kind))
            for i in range(len(shapes))
        ]
        return [
            torch.from_numpy(np.ctypeslib.as_array(pointer, shape))
            for pointer, shape in zip(pointers, shapes, strict=True)
        ]


def gather_step(
    x: Tensor, y: Tensor, centers: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """PyTorch's best form: no autograd, and no work that grows with the classes."""
    rows = x.movedim(1, -1)
    residual = (rows - centers.index_select(0, y).view(rows.shape)).flatten(0, -2)
    loss = torch.dot(residual.flatten(), residual.flatten()) / (2 * len(y))
    gradient = (residual * (LOSS_WEIGHT / len(y))).view(rows.shape).movedim(-1, 1)
    counts.index_add_(0, y, torch.ones_like(y, dtype=x.dtype))
    rate = ALPHA / (1 + counts.index_select(0, y))
    counts.index_fill_(0, y, 0)
    centers.index_add_(0, y, residual.mul_(rate[:, None]))
    return loss, gradient.contiguous()


def dense_step(
    x: Tensor, y: Tensor, centers: Tensor, _counts: Tensor
) -> tuple[Tensor, Tensor]:
    """The distance from every row to every center, a mask, and autograd."""
    x, table = x.detach().requires_grad_(), centers.detach().requires_grad_()
    squared = x.square().sum(1, keepdim=True) + table.square().sum(1) - 2 * x @ table.T
    mask = y[:, None] == torch.arange(len(table), device=y.device)
    loss = (squared * mask).sum() / (2 * len(y))
    gradient, pull = torch.autograd.grad(loss, (x, table))
    centers.addcmul_(pull, (-ALPHA * len(y) / (1 + mask.sum(0)))[:, None])
    return loss.detach(), gradient * LOSS_WEIGHT


class Torch:
    def __init__(
        self, case: Case, device: str, step: Callable[..., tuple[Tensor, Tensor]]
    ) -> None:
        self._step = step
        self._centers = torch.zeros(
            case.classes, case.dim, dtype=case.dtype, device=device
        )
        self._counts = self._centers.new_zeros(case.classes)

    def step(self, batch: Batch) -> None:
        self._last = self._step(
            batch.features, batch.labels, self._centers, self._counts
        )

    def outputs(self) -> list[Tensor]:
        return [*self._last, self._centers]


class TorchGraph(Torch):
    """The compiled step, replayed as a CUDA graph.

    A graph reads fixed addresses. There is one for each feature tensor, as if a
    net had written there, so only the labels are copied in.
    """

    def __init__(self, case: Case, features: list[Tensor]) -> None:
        super().__init__(case, "cuda", torch.compile(gather_step, dynamic=False))
        self._labels = torch.zeros(case.rows, dtype=torch.int64, device="cuda")
        state = (self._labels, self._centers, self._counts)
        for x in features:  # Whatever is compiled or tuned must precede a capture.
            self._step(x, *state)
        self._graphs = {}
        for x in features:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._graphs[x.data_ptr()] = graph, self._step(x, *state)
        self._centers.zero_()

    def step(self, batch: Batch) -> None:
        graph, self._last = self._graphs[batch.features.data_ptr()]
        self._labels.copy_(batch.labels)
        graph.replay()


class Copy:
    """One copy of the features: the limit for anything that writes a gradient."""

    def __init__(self, case: Case, device: str) -> None:
        self._to = torch.empty(case.shape, dtype=case.dtype, device=device)

    def step(self, batch: Batch) -> None:
        self._to.copy_(batch.features)

    def outputs(self) -> list[Tensor]:
        return []
