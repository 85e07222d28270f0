"""CosFace and center loss over sampled classes in PyTorch, for many_classes.py."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from layer_methods import gather_step
from torch import Tensor

SCALE, MARGIN = 30.0, 0.35
RATE, MOMENTUM, DECAY = 0.05, 0.9, 5e-4
Product = Callable[[Tensor, Tensor], Tensor]


def with_mm(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """A private operator. On AMD's processors it is twice as fast as MKL's `mm`."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def pick(table: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    rows = table.index_select(0, classes)
    return rows, 1 / torch.linalg.vector_norm(rows, dim=1)


def score(products: Tensor, inverse: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the products."""
    if torch.compiler.is_compiling():  # This form fuses into one pass over a row.
        own = columns[:, None] == torch.arange(len(inverse), device=columns.device)
        logs = (products * inverse - own * (SCALE * MARGIN)).log_softmax(1)
        slopes = (logs.exp() - own.float()) * (inverse / len(columns))
        return -(logs * own).sum(1).mean(), slopes
    targets = torch.arange(len(columns), device=columns.device), columns
    scores = products.mul_(inverse)
    scores[targets] -= SCALE * MARGIN
    chances = scores.softmax(1)
    loss = -chances[targets].log().mean()
    chances[targets] -= 1
    return loss, chances.mul_(inverse / len(columns))


def along(gradient: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
    """How much of each row to take from its gradient, as its length has no effect."""
    products: Tensor = torch.linalg.vecdot(gradient, rows)
    return (products * inverse.square())[:, None]


def update(
    tables: "Tables", classes: Tensor, rows: Tensor, gradient: Tensor, shares: Tensor
) -> None:
    moves = tables.history.index_select(0, classes).mul_(MOMENTUM)
    moves.add_(gradient, alpha=RATE).addcmul_(rows, DECAY - shares, value=RATE)
    tables.history[classes] = moves
    tables.weights[classes] = (
        rows - moves if torch.compiler.is_compiling() else rows.sub_(moves)
    )


class Tables:
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.history, self.centers = (torch.zeros_like(weights) for _ in range(2))
        self.counts = weights.new_zeros(len(weights))


class Sparse:
    """No autograd, and no work that grows with the classes."""

    def __init__(
        self, tables: Tables, sampled: int, product: Product, compiled: bool = False
    ) -> None:
        self.tables, self.sampled, self.product = tables, sampled, product
        self.random = np.random.default_rng(0)
        parts: list[Any] = [pick, score, along, update, gather_step]
        self.pick, self.score, self.along, self.update, self.pull = (
            torch.compile(part, dynamic=False, disable=not compiled) for part in parts
        )

    def draw(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        own, columns = np.unique(labels.cpu(), return_inverse=True)
        others = self.random.choice(len(self.tables.weights), self.sampled, False)
        classes = np.concatenate([own, others[~np.isin(others, own)]])[: self.sampled]
        device = labels.device
        return torch.tensor(classes, device=device), torch.tensor(
            columns, device=device
        )

    def step(self, x: Tensor, labels: Tensor) -> float:
        classes, columns = self.draw(labels)
        rows, inverse = self.pick(self.tables.weights, classes)
        inverse_x = 1 / torch.linalg.vector_norm(x, dim=1)
        scaled = x * (SCALE * inverse_x[:, None])
        loss, slopes = self.score(self.product(scaled, rows.T), inverse, columns)
        pulled = self.product(slopes, rows)
        pulled -= x * along(pulled, x, inverse_x)
        self.gradient = pulled.mul_(SCALE * inverse_x[:, None])
        gradient = self.product(slopes.T, scaled)
        shares = self.along(gradient, rows, inverse)
        self.update(self.tables, classes, rows, gradient, shares)
        self.gradient += self.pull(x, labels, self.tables.centers, self.tables.counts)[
            1
        ]
        return float(loss)


class PartialFc(Sparse):
    """Its method: a tenth of the classes, and momentum and decay move every row.

    The original also builds a gradient as large as the table, which is spared here.
    """

    def __init__(self, tables: Tables, product: Product) -> None:
        super().__init__(tables, len(tables.weights) // 10, product)
        self.update = self.update_all

    @staticmethod
    def update_all(
        tables: Tables, classes: Tensor, rows: Tensor, gradient: Tensor, shares: Tensor
    ) -> None:
        tables.history.mul_(MOMENTUM).add_(tables.weights, alpha=RATE * DECAY)
        gradient.addcmul_(rows, shares, value=-1)
        tables.history.index_add_(0, classes, gradient, alpha=RATE)
        tables.weights.sub_(tables.history)
