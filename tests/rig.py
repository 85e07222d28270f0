"""Small nets, solvers and data sets for the tests of the layer and of Caffe."""

import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np

import caffe

BIN = Path(sys.executable).parent
SOLVERS = {
    "SGD": "momentum: 0.9",
    "Nesterov": "momentum: 0.9",
    "AdaGrad": "",
    "RMSProp": "",
    "AdaDelta": "momentum: 0.9",
    "Adam": "momentum: 0.9",
}


def close(found, expected, case=""):
    """Equal to float32 rounding, gathered over a few steps."""
    assert np.isfinite(found).all(), case
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5, err_msg=case)


def center_loss(settings="num_output: 5", extra="", bottom="x"):
    return f"""layer {{ name: "center" type: "CenterLoss" bottom: "{bottom}"
      bottom: "y" top: "center" {extra} center_loss_param {{ {settings} }} }}\n"""


def inputs(shape=(8, 3), label_shape=None):
    return f"""force_backward: true
      layer {{ name: "in" type: "Input" top: "x" top: "y" input_param {{
        shape {{ dim: {list(shape)} }}
        shape {{ dim: {list(label_shape or shape[:1])} }} }} }}\n"""


def data_layer(source, batch):
    return f"""layer {{ name: "in" type: "Data" top: "x" top: "y"
      data_param {{ source: "{source}" backend: LMDB batch_size: {batch} }} }}\n"""


def image_layer(source, batch, extra=""):
    return f"""layer {{ name: "in" type: "ImageData" top: "x" top: "y"
      transform_param {{ scale: 0.004 }}
      image_data_param {{ source: "{source}" batch_size: {batch} {extra} }} }}\n"""


def linear(name, bottom, width):
    return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}"
      top: "{name}" inner_product_param {{ num_output: {width}
        weight_filler {{ type: "xavier" }} }} }}\n"""


def joint_head(settings="", loss_param="", classes=5, width=3):
    """A feature, softmax loss and then center loss, on top of x and y."""
    return (
        linear("feature", "x", width)
        + linear("score", "feature", classes)
        + f"""layer {{ name: "softmax" type: "SoftmaxWithLoss" bottom: "score"
          bottom: "y" top: "softmax" {loss_param} }}\n"""
        + center_loss(
            f"num_output: {classes} {settings}",
            f"loss_weight: 0.1 {loss_param}",
            "feature",
        )
    )


def make_net(folder, text, phase=caffe.TRAIN):
    (folder / "net.prototxt").write_text(text)
    return caffe.Net(folder / "net.prototxt", phase)


def write_solver(folder, net, extra="", kind="SGD"):
    folder.mkdir(exist_ok=True)
    (folder / "net.prototxt").write_text(net)
    path = folder / "solver.prototxt"
    path.write_text(f"""net: "{folder}/net.prototxt" type: "{kind}" {SOLVERS[kind]}
      base_lr: 0.05 lr_policy: "multistep" stepvalue: 5 gamma: 0.5
      weight_decay: 0.01 random_seed: 7 snapshot_prefix: "{folder}/run" {extra}""")
    return path


def make_solver(folder, net, extra="", kind="SGD"):
    return caffe.get_solver(write_solver(folder, net, extra, kind))


def feed(net, x, y):
    for name, values in (("x", x), ("y", y)):
        net.blobs[name].reshape(*np.shape(values))
        net.blobs[name].data[...] = values


def random_batch(seed, rows=8, dim=3, classes=5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, dim)).astype("f"), rng.integers(classes, size=rows)


def centers(net):
    return net.params["center"][0].data


def parameters(net):
    return np.concatenate([b.data.ravel() for p in net.params.values() for b in p])


def write_lmdb(path, features, labels):
    with lmdb.open(str(path)) as db, db.begin(write=True) as records:
        for i, (x, y) in enumerate(zip(features, labels, strict=True)):
            datum = caffe.io.array_to_datum(x.reshape(-1, 1, 1), int(y))
            records.put(b"%08d" % i, datum.SerializeToString())
    return path


def write_images(folder, count):
    """Lines of an image list, for seeded 4 x 4 pictures in five classes."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for i in range(count):
        pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"face {i}.png")
    return [f"{folder}/face {i}.png {i % 5}" for i in range(count)]


def run(*command, timeout=120, **options):
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def run_caffe(*arguments, **options):
    return run(BIN / "caffe", *arguments, **options)


def mpirun(ranks, *options):
    local = ["--mca", "btl", "self,vader"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks),
            *(options or local)]  # fmt: skip
