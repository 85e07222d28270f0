"""Each layer's backward pass, checked against finite differences of its forward."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from caffe._caffe import Blob, Error, Net

# As shares of a blob's root mean square. No one step suits all in float32: a ReLU near
# its kink needs a short one, and a loss, which sums a whole batch, a long one.
_STEPS, _LOSS_STEP = (1e-2, 1e-1, 1e-3), 1.0
# A change of the output below this, for a step of 1, is taken for rounding.
_NEGLIGIBLE = 1e-4


def check_gradients(
    net: Net, tolerance: float = 0.01, samples: int = 16, seed: int = 0
) -> dict[tuple[str, str], float]:
    """Check every gradient that `net.backward()` computes, one layer at a time.

    The net is run forward once, on its inputs as they are or on its data layer's next
    batch. For `samples` values of each bottom and learnable blob, the gradient of a
    random sum of the layer's tops is then compared with finite differences.

    Returns the largest difference, as a share of the largest gradient, for each
    (layer, bottom or "blobs[i]"). It is NaN for a layer that draws random numbers,
    such as Dropout. Raises `caffe.Error` if one is above `tolerance`. Weights, centers
    and BatchNorm statistics are held still, and are left as they were.

    A layer whose backward pass is by design no derivative fails: CenterLoss with
    `type: COSINE` and a margin below 1, or Normalize with `fix_gradient`. So may a
    loss with kinks on more than some thousand values, for float32's rounding.
    """
    if len(net.layer_dict) < len(net.layers):
        raise Error("Two layers have one name. Give each its own.")
    random, errors = np.random.default_rng(seed), {}
    blobs, learnable = net.blobs, net._learnable
    learning = [b for b, rate in zip(learnable, net._rates, strict=True) if rate]
    for index, (name, layer) in enumerate(net.layer_dict.items()):
        bottoms, tops = (
            [blobs[blob] for blob in names[name]]
            for names in (net.bottom_names, net.top_names)
        )
        wanted = net._bottom_need_backward[index]
        checked = {
            blob: blobs[blob]
            for blob, needed in zip(net.bottom_names[name], wanted, strict=True)
            if needed
        }
        checked |= {
            f"blobs[{i}]": b for i, b in enumerate(layer.blobs) if b in learning
        }
        is_written = layer.type != "Split"  # Caffe puts those in itself.
        if checked and tops and is_written and net._layer_need_backward[index]:
            held = [*bottoms, *layer.blobs]
            probe = _Probe(net, name, held, tops, random)
            for what, gradient in probe.gradients(checked).items():
                errors[name, what] = probe.error(
                    checked[what], gradient, samples, tolerance / 10
                )
        with _kept(layer.blobs):
            net.forward(start=name, end=name)
    if not errors:
        raise Error(
            "The net computes no gradient. Give it a loss, or set force_backward: true."
        )
    if wrong := [
        f"{n} to {b} by {e:.1%}" for (n, b), e in errors.items() if e > tolerance
    ]:
        raise Error(f"Gradients differ from finite differences: {', '.join(wrong)}.")
    return errors


class _Probe:
    """One layer as a function from its `held` blobs to a random sum of its tops."""

    def __init__(
        self,
        net: Net,
        name: str,
        held: list[Blob],
        tops: list[Blob],
        random: np.random.Generator,
    ) -> None:
        self._net, self._name, self._held, self._tops = net, name, held, tops
        self._random = random
        self._outputs = self._run()
        self._repeats = all(
            np.array_equal(self._outputs, self._run(), equal_nan=True) for _ in range(3)
        )
        # Of a loss layer's tops, only those with a loss weight pass a gradient back.
        names = net.top_names[name]
        losses = [bool(net.blob_loss_weights[top]) for top in names]
        self._steps = _STEPS + (_LOSS_STEP,) * any(losses)
        self._weights = [
            random.normal(size=top.shape).astype(np.float32)
            if not any(losses)
            else np.full(top.shape, is_loss, np.float32)
            for top, is_loss in zip(tops, losses, strict=True)
        ]
        self._sum = np.concatenate([weights.ravel() for weights in self._weights])

    def _run(self, change: Callable[[], None] = lambda: None) -> NDArray[np.float64]:
        with _kept(self._held):
            change()
            self._net.forward(start=self._name, end=self._name)
            return np.concatenate([t.read().ravel() for t in self._tops], dtype=float)

    def gradients(self, blobs: dict[str, Blob]) -> dict[str, NDArray[np.float32]]:
        net, touched = self._net, [*blobs.values(), *self._tops]
        with _kept(self._held), _kept(touched, "diff"):
            net.forward(start=self._name, end=self._name)
            for blob in blobs.values():
                blob.diff[...] = 0
            for top, weights in zip(self._tops, self._weights, strict=True):
                top.diff[...] = weights
            try:
                net.backward(start=self._name, end=self._name)
            finally:  # Or a solver's next step would move the centers by this batch.
                net._clear_states()
            return {name: blob.diff.ravel().copy() for name, blob in blobs.items()}

    def error(
        self, blob: Blob, gradient: NDArray[np.float32], samples: int, enough: float
    ) -> float:
        if not self._repeats:
            return np.nan
        if not np.isfinite(gradient).all():
            return np.inf
        # The largest gradients, and others that may be wrongly small.
        largest = np.argsort(-abs(gradient))[: samples // 4]
        others = self._random.permutation(len(gradient))[: samples - len(largest)]
        size = float(np.sqrt(np.square(blob.read(), dtype=float).mean())) or 1.0
        scale = max(float(abs(gradient).max(initial=0)), _NEGLIGIBLE / size)
        worst = 0.0
        for place in {*largest.tolist(), *others.tolist()}:
            ours, best = float(gradient[place]), np.inf
            for step in self._steps:
                slopes = self._slopes(blob, place, step * size)
                # A kink has only one-sided slopes. A long step would bias those.
                for slope in slopes if step == min(_STEPS) else slopes[:1]:
                    if np.isfinite(slope):
                        best = min(best, abs(slope - ours) / max(scale, abs(slope)))
                if best < enough:
                    break
            worst = max(worst, best)
        return worst

    def _slopes(self, blob: Blob, place: int, step: float) -> list[float]:
        """The central difference, and then the one-sided ones."""
        start = blob.read().flat[place]

        def rise(value: np.float32) -> float:
            outputs = self._run(lambda: blob.data.put(place, value))
            with np.errstate(invalid="ignore"):
                return float((outputs - self._outputs) @ self._sum)

        high, low = np.float32(start + step), np.float32(start - step)
        up, down = rise(high), rise(low)
        rises = (up - down, high - low), (up, high - start), (down, low - start)
        return [change / float(run) for change, run in rises if run]


@contextmanager
def _kept(blobs: Iterable[Blob], which: str = "data") -> Iterator[None]:
    """Put the blobs' data, or their diff, back afterwards."""
    before = [(blob, getattr(blob, which).copy()) for blob in blobs]
    try:
        yield
    finally:
        for blob, values in before:
            getattr(blob, which)[...] = values
