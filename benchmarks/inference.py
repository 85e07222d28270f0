"""Time a backbone's forward pass in Caffe beside the same net in ONNX Runtime.

Both have the same weights, must give the same features, and then take turns. Each
call starts from an array of prepared images and ends with an array of features.
"""

import argparse
import io
import os
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import training_step_nets as nets
from numpy.typing import NDArray
from training_step import SOLVER, CaffeSolver, Weights, batch, milliseconds

import caffe
from centerloss.nets.loading import make_net

Forward = Callable[[NDArray[Any]], NDArray[Any]]


def in_caffe(proto: Any, weights: Weights, precision: str) -> Forward:
    message = type(proto)(precision=precision)
    message.MergeFrom(proto)
    net = make_net(message)
    for name, blobs in net.params.items():
        for blob, values in zip(blobs, weights[name], strict=True):
            blob.data[...] = values
    net.share_memory()
    last = len(net.layers) - 1
    data, feature = net.blobs["data"], net.blobs[proto.layer[-1].top[0]]

    def forward(images: NDArray[Any]) -> NDArray[Any]:
        data.reshape(*images.shape)
        data.data[...] = images
        net._forward(0, last)  # As Model.embed does.
        features: NDArray[Any] = feature.read().copy()
        return features

    return forward


def in_onnx_runtime(proto: Any, weights: Weights, images: NDArray[Any]) -> Forward:
    """The graph has a fixed batch, which leaves the runtime the most to optimize."""
    import onnxruntime
    import torch
    from training_step_torch import Twin

    file, twin = io.BytesIO(), Twin(proto, weights).eval()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.tensor(images),)
        torch.onnx.export(twin, example, file, input_names=["data"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda images: session.run(None, {"data": images})[0]


def measure(name: str, sizes: list[int], rounds: int) -> None:
    proto = nets.NETS[name]()
    trainer, (images, labels) = CaffeSolver(proto, SOLVER), batch(proto)
    trainer.net.share_memory()
    trainer.feed(images, labels)
    trainer.net.forward()  # Gives BatchNorm its statistics.
    weights = trainer.weights()
    del proto.layer[-3:]
    ours = {"Ours": in_caffe(proto, weights, "FLOAT32")}
    if caffe._caffe.has_bfloat16():
        ours["Ours, bfloat16"] = in_caffe(proto, weights, "BFLOAT16")
    for size in sizes:
        some = np.resize(images, (size, *images.shape[1:]))
        forwards = ours | {"ONNX Runtime": in_onnx_runtime(proto, weights, some)}
        features = {who: forward(some) for who, forward in forwards.items()}
        gap = np.linalg.norm(features["Ours"] - features["ONNX Runtime"])
        if gap > 0.01 * np.linalg.norm(features["Ours"]):
            sys.exit(f"{name}: ONNX Runtime gives other features")
        times: dict[str, list[float]] = {who: [] for who in forwards}
        for _ in range(rounds):
            for who, forward in forwards.items():
                times[who].append(milliseconds(partial(forward, some), 0.15))
        for who, turns in times.items():
            median = statistics.median(turns)
            ratio = median / statistics.median(times["Ours"])
            print(
                f"| {name} | {size} | {who} | {median:.2f} "
                f"| {min(turns):.2f}-{max(turns):.2f} | {ratio:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", help=f"any of {', '.join(nets.NETS)}")
    parser.add_argument("--images", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in set(options.nets) - set(nets.NETS):
        parser.error(f"{name} is not a known net")
    caffe.log_to_file(os.devnull)
    print("| Net | Images | Contender | Forward, ms | Range | Against ours |")
    print("|---|--:|---|--:|--:|--:|")
    for name in options.nets or nets.NETS:
        measure(name, options.images, options.rounds)


if __name__ == "__main__":
    main()
