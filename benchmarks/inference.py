"""Time a backbone's forward pass beside the same net in ONNX Runtime and OpenVINO.

All have the same weights, must give the same features, and then take turns. Each
call starts from an array of prepared images and ends with an array of features. For a
net from timm, ours in float32 is `Model.embed`, which also standardizes the pixels,
and the others run timm's own export.
"""

import argparse
import importlib.util
import io
import os
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import training_step_nets as nets
from imported_step import MEAN, SCALE, imported
from numpy.typing import NDArray
from training_step import SOLVER, CaffeSolver, Weights, batch, milliseconds

import caffe
from centerloss.nets.filling import filled_net

Forward = Callable[[NDArray[Any]], NDArray[Any]]
Calls = dict[str, Callable[[], NDArray[Any]]]  # Each contender on the same images.


def in_caffe(proto: Any, weights: Weights, precision: str) -> Forward:
    message = type(proto)(precision=precision)
    message.MergeFrom(proto)
    net = filled_net(message, weights, "the benchmark")
    net.share_memory()
    last = len(net.layers) - 1
    data, feature = (net.blobs[proto.layer[i].top[0]] for i in (0, -1))

    def forward(images: NDArray[Any]) -> NDArray[Any]:
        data.reshape(*images.shape)
        data.data[...] = images
        net._forward(0, last)  # As Model.embed does.
        features: NDArray[Any] = feature.read().copy()
        return features

    return forward


def as_onnx(module: Any, images: NDArray[Any]) -> bytes:
    """The graph has a fixed batch, which leaves a runtime the most to optimize."""
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.tensor(images),)
        torch.onnx.export(
            module.eval(), example, file, input_names=["data"], dynamo=False
        )  # type: ignore[arg-type]
    return file.getvalue()


def peers(module: Any, images: NDArray[Any]) -> Calls:
    import onnxruntime

    graph, threads = (
        as_onnx(module, images),
        int(os.environ.get("OMP_NUM_THREADS", "0")),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options)
    calls: Calls = {"ONNX Runtime": lambda: session.run(None, {"data": images})[0]}
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        for name, hint in _precisions("OpenVINO", "f32", "bf16").items():
            config = {
                "INFERENCE_PRECISION_HINT": hint,
                "INFERENCE_NUM_THREADS": threads,
            }
            compiled = core.compile_model(core.read_model(graph), "CPU", config)
            infer = partial(compiled.create_infer_request().infer, share_inputs=True)
            calls[name] = partial(lambda infer: infer(images)[0], infer)
    return calls


def _precisions(who: str, full: str, half: str) -> dict[str, str]:
    halved = {f"{who}, bfloat16": half} if caffe._caffe.has_bfloat16() else {}
    return {who: full} | halved


def own_net(name: str, sizes: list[int]) -> Iterator[Calls]:
    from training_step_torch import Twin

    proto = nets.NETS[name]()
    trainer, (images, labels) = CaffeSolver(proto, SOLVER), batch(proto)
    trainer.net.share_memory()
    trainer.feed(images, labels)
    trainer.net.forward()  # Gives BatchNorm its statistics.
    weights = trainer.weights()
    del proto.layer[-3:]
    kinds = _precisions("Ours", "FLOAT32", "BFLOAT16")
    ours = {who: in_caffe(proto, weights, kind) for who, kind in kinds.items()}
    for size in sizes:
        some = np.resize(images, (size, *images.shape[1:]))
        calls: Calls = {who: partial(forward, some) for who, forward in ours.items()}
        yield calls | peers(Twin(proto, weights), some)


def timm_net(name: str, sizes: list[int], side: int) -> Iterator[Calls]:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        model = imported(name, (8, 3, side, side), Path(folder))
        module = torch.load(Path(folder, "net.pt"), weights_only=False)
        half = in_caffe(model.run.backbone(), model.layer_weights, "BFLOAT16")
        for size in sizes:
            noise = np.random.default_rng(0).normal(
                MEAN, 1 / SCALE, (size, side, side, 3)
            )
            pixels = noise.clip(0, 255).astype(np.uint8)
            rgb = ((pixels.transpose(0, 3, 1, 2) - float(MEAN)) * SCALE).astype(
                "f4", "C"
            )
            calls: Calls = {"Ours": partial(model.embed, pixels)}
            if caffe._caffe.has_bfloat16():
                calls["Ours, bfloat16"] = partial(half, rgb[:, ::-1].copy())
            yield calls | peers(module, rgb)


def measure(name: str, calls: Calls, rounds: int) -> None:
    expected = calls["Ours"]()
    for who, call in calls.items():
        gap = np.linalg.norm(call() - expected) / np.linalg.norm(expected)
        if "bfloat16" not in who and not gap <= 0.01:
            sys.exit(f"{name}: {who} gives other features")
    times: dict[str, list[float]] = {who: [] for who in calls}
    for _ in range(rounds):
        for who, call in calls.items():
            times[who].append(milliseconds(call, 0.15))
    for who, turns in times.items():
        median = statistics.median(turns)
        ratio = median / statistics.median(times["Ours"])
        print(
            f"| {name} | {len(expected)} | {who} | {median:.2f} "
            f"| {min(turns):.2f}-{max(turns):.2f} | {ratio:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "nets", nargs="*", help=f"any of {', '.join(nets.NETS)}, or timm's names"
    )
    parser.add_argument("--images", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--size", type=int, default=112, help="for timm's nets")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    caffe.log_to_file(os.devnull)
    print("| Net | Images | Contender | Forward, ms | Range | Against ours |")
    print("|---|--:|---|--:|--:|--:|")
    for name in options.nets or nets.NETS:
        make = own_net if name in nets.NETS else partial(timm_net, side=options.size)
        for calls in make(name, options.images):
            measure(name, calls, options.rounds)


if __name__ == "__main__":
    main()
