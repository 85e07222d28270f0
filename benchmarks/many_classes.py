"""Time a whole step of CosFace and center loss over sampled classes, beside PyTorch.

Caffe's turns come before PyTorch's, since each needs 6 GB at a million classes.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import many_classes_torch as peer
import numpy as np
import torch
from layer_step import used_megabytes
from losses import CaffeStep, net_on_input, set_up, take_turns
from numpy.typing import NDArray

from centerloss.nets.head import add_joint_head

ROWS, DIM, SAMPLED = 256, 512, 8192
Batch = tuple[NDArray[np.float32], NDArray[np.int64]]
Times = dict[tuple[str, int], float]


def batches(classes: int) -> list[Batch]:
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, DIM), dtype=np.float32)
    return [(x, random.integers(classes, size=ROWS)) for _ in range(1000)]


def stepping(step: Callable[..., float], given: list[Any]) -> Callable[[], float]:
    stream = itertools.cycle(given)
    return lambda: step(*next(stream))


def ours(classes: int, gpu: bool) -> CaffeStep:
    net = net_on_input((ROWS, DIM))
    add_joint_head(
        net,
        net.data,
        net.label,
        classes,
        sampled_classes=SAMPLED,
        loss="cosface+center",
        init="zero",
        loss_weight=0.01,
    )
    proto = net.to_proto()
    proto.force_backward = True  # As if a backbone wanted the features' gradient.
    made = CaffeStep(proto, "cosface_loss", gpu, rate=0.05)
    # New memory costs nothing until it is written, as a long run would have.
    for table in (*made.solver._history, *made.net.params["center_loss"]):
        table.data[...] = 0
    return made


def time_caffe(counts: list[int], gpu: bool) -> tuple[Times, dict[int, float]]:
    device = "cuda" if gpu else "cpu"
    steps, megabytes = {}, {}
    for classes in counts:
        before = used_megabytes(device, reset=True)
        step = steps["Caffe", classes] = stepping(
            ours(classes, gpu).step, batches(classes)
        )
        for _ in range(3):
            step()
        megabytes[classes] = used_megabytes(device, reset=False) - before
    return take_turns(steps), megabytes


def time_torch(counts: list[int], gpu: bool) -> Times:
    device = "cuda" if gpu else "cpu"
    fastest = peer.with_mm if gpu else peer.with_onednn
    forms: dict[str, Callable[[peer.Tables], peer.Sparse]] = {
        "PyTorch": partial(peer.Sparse, sampled=SAMPLED, product=peer.with_mm),
        "PyTorch, compiled": partial(
            peer.Sparse, sampled=SAMPLED, product=peer.with_mm, compiled=True
        ),
    }
    if not gpu:
        forms["PyTorch, compiled, oneDNN's products"] = partial(
            peer.Sparse, sampled=SAMPLED, product=fastest, compiled=True
        )

    def tensors(classes: int) -> list[Any]:
        x = torch.tensor(batches(classes)[0][0], device=device)
        return [(x, torch.tensor(y, device=device)) for _, y in batches(classes)]

    # With every class sampled, all must train alike.
    made = ours(SAMPLED, gpu)
    start = torch.tensor(made.net.params["classifier"][0].read(), device=device)
    expected = [made.step(*batches(SAMPLED)[0]) for _ in range(3)]
    for name, form in forms.items():
        method = form(peer.Tables(start.clone()))
        losses = [method.step(*tensors(SAMPLED)[0]) for _ in range(3)]
        error = np.abs(method.gradient.cpu().numpy() - made.net.blobs["data"].diff)
        if not (np.allclose(losses, expected, 1e-4) and error.max() < 1e-6):
            sys.exit(f"{name} disagrees: its losses are {losses}, ours {expected}")

    forms["Partial FC's method, rate 0.1"] = partial(peer.PartialFc, product=fastest)
    times: Times = {}
    for classes in counts:
        torch.compiler.reset()
        tables = peer.Tables(torch.rand(classes, DIM, device=device).sub_(0.5))
        given = tensors(classes)
        times |= take_turns(
            {(n, classes): stepping(f(tables).step, given) for n, f in forms.items()}
        )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[10**4, 10**6])
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    counts = sorted(options.classes)
    if counts[0] < SAMPLED:
        parser.error(f"--classes must be at least {SAMPLED}")
    set_up(options.gpu)
    times, megabytes = time_caffe(counts, options.gpu)
    times |= time_torch(counts, options.gpu)

    def row(title: str, cells: list[str]) -> None:
        print(f"| {title} | {' | '.join(cells)} |")

    row("Classes", [f"{classes:,}" for classes in counts])
    print("|---" + "|--:" * len(counts) + "|")
    for name in dict.fromkeys(name for name, _ in times):
        row(f"{name}, ms", [f"{times[name, classes]:.1f}" for classes in counts])
    row("Caffe's peak memory, MB", [f"{megabytes[c]:,.0f}" for c in counts])
    row("Its three tables, MB", [f"{3 * c * DIM * 4 / 1e6:,.0f}" for c in counts])


if __name__ == "__main__":
    main()
