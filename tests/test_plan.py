"""Planned nets against Caffe's own layers, on seeded random graphs."""

import random

import numpy as np
import pytest
import threadpoolctl
from random_nets import RandomNet

import caffe


class Pair:
    """One net twice, with the same weights: `ours` is planned, and `theirs` is not."""

    def __init__(self, graph, phase, folder, monkeypatch, device, settings=""):
        self.graph, self.device = graph, device
        self.random = np.random.default_rng(0)
        backward = "force_backward: true" if phase == caffe.TRAIN else ""
        path = folder / "net.prototxt"
        path.write_text(f"{backward} {settings} {graph.text}")
        self.ours = caffe.Net(path, phase)
        caffe.set_mode_cpu()
        with monkeypatch.context() as patch:
            patch.setenv("CAFFE_ENGINE", "CAFFE")
            self.theirs = caffe.Net(path, phase)
        for name, blobs in self.ours.params.items():
            for i, blob in enumerate(blobs):
                if name.startswith("BatchNorm"):
                    blob.data[...] = self.random.uniform(1, 2, blob.shape)
                self.theirs.params[name][i].data[...] = blob.data

    def both(self, act):
        caffe.set_mode_cpu()
        act(self.theirs)
        if self.device == "gpu":
            caffe.set_mode_gpu()
        act(self.ours)

    def write(self, names, field):
        for name in names:
            values = self.random.normal(size=self.theirs.blobs[name].shape)
            for net in self.ours, self.theirs:
                getattr(net.blobs[name], field)[...] = values

    def forward(self, images=None):
        if images:
            self.both(lambda net: net.blobs["x"].reshape(images, *self.graph.shape[1:]))
        self.write(["x"], "data")
        self.both(lambda net: net.forward())

    def backward(self):
        self.write(self.graph.outputs, "diff")
        self.both(lambda net: net.backward())

    def check(self, blobs=None, fields=("data", "diff"), share=2e-4, weights=True):
        share = max(share, 0.05 * (self.device == "gpu"))  # cuDNN rounds to TF32.
        arrays = [
            (name, self.ours.blobs[name], self.theirs.blobs[name])
            for name in blobs or self.theirs.blobs
        ]
        for name, theirs in self.theirs.params.items() if weights else ():
            pairs = zip(self.ours.params[name], theirs, strict=True)
            arrays += [(name, *pair) for pair in pairs]
        for name, ours, theirs in arrays:
            for field in fields:
                found, expected = getattr(ours, field), getattr(theirs, field)
                # A bias before a BatchNorm has no gradient but rounding.
                scale = np.linalg.norm(expected) + (30 if ours.count < 99 else 1)
                gap = np.linalg.norm(found - expected) / scale
                # Rounding may put one value of many on the other side of a bend.
                bent = field == "diff" and not self.graph.smooth
                assert gap <= max(share, 0.02 * bent), (
                    f"{field} of {name} in\n{self.graph.text}"
                )


@pytest.fixture(params=["DEFAULT", "GRAPH"])
def pairs(request, device, tmp_path, monkeypatch):
    """Yields pairs of random nets, on one to three threads."""
    if device == "cpu" and request.param == "GRAPH":
        pytest.skip("CUDA graphs need a GPU")
    monkeypatch.setenv("CAFFE_ENGINE", request.param)

    def each(seeds, phase=caffe.TRAIN, settings="", smooth=False):
        for seed in seeds:
            if device == "gpu":
                caffe.set_mode_gpu()
            caffe.set_random_seed(seed)
            graph = RandomNet(seed, smooth or seed % 4 == 3)
            with threadpoolctl.threadpool_limits(1 + seed % 3, "openmp"):
                yield Pair(graph, phase, tmp_path, monkeypatch, device, settings)

    return each


def test_every_blob_reads_as_in_caffe(pairs):
    for pair in pairs(range(40)):
        for images in None, 3:
            pair.forward(images)
            pair.backward()
            pair.check()
        # Once more, which spoils the gradient of Caffe's own Scale.
        pair.backward()
        pair.check(weights=False)


@pytest.mark.parametrize("settings", ["", "debug_info: true"])
def test_shared_memory_changes_no_result(pairs, settings):
    for pair in pairs(range(40, 70), settings=settings):
        keep = random.Random(0).sample(list(pair.ours.blobs), 2)
        pair.ours.share_memory(keep)
        for images in None, None, None, 3:  # A CUDA graph runs from the second on.
            pair.forward(images)
            pair.backward()
            pair.check(["x", *keep, *pair.graph.outputs])


def test_passes_start_and_stop_anywhere(pairs):
    for pair in pairs(range(70, 110)):
        names = list(pair.theirs._layer_names)
        draw = random.Random(len(names))
        for _ in range(3):
            pair.forward()
            for step in "forward", "backward":
                cut = draw.randrange(1, len(names))
                before, after = names[cut - 1 : cut + 1]
                field = "data" if step == "forward" else "diff"
                # Rerunning a layer in place would apply it twice in Caffe too.
                if step == "forward" and draw.random() < 0.5:
                    continue
                if step == "forward":
                    pair.both(lambda net, end=before: net.forward(end=end))
                else:
                    pair.write(pair.graph.outputs, "diff")
                    pair.both(lambda net, end=after: net.backward(end=end))
                pair.check(pair.theirs.top_names[before], [field])
                if step == "forward":
                    pair.both(lambda net, start=after: net.forward(start=start))
                else:
                    pair.write(pair.theirs.bottom_names[after], "diff")
                    pair.both(lambda net, start=before: net.backward(start=start))
            pair.check()


@pytest.mark.parametrize("shared", [False, True])
def test_inference_follows_its_weights(pairs, shared):
    for pair in pairs(range(110, 140), caffe.TEST):
        blobs = pair.graph.outputs if shared else None
        if shared:
            pair.ours.share_memory()
        for images in 1, 8, 1:
            pair.forward(images)
            pair.check(blobs, ["data"])
        held = []
        for net in pair.ours, pair.theirs:
            held.append(net.params[pair.graph.layers[0]][0].data)
            for name in list(net.params)[1:]:
                net.params[name][0].data[...] *= 0.9
        for _ in range(2):  # The second time, nothing tells the net of the write.
            for array in held:
                array *= -1
            pair.forward()
            pair.check(blobs, ["data"])


def test_bfloat16_is_near_float32(pairs):
    if not caffe._caffe.has_bfloat16():
        pytest.skip("needs bfloat16 instructions")
    for phase in caffe.TRAIN, caffe.TEST:
        for pair in pairs(range(20), phase, "precision: BFLOAT16", smooth=True):
            pair.ours.share_memory()
            pair.forward()
            blobs = ["x", *pair.graph.outputs]
            pair.check(blobs, ["data"], share=0.03)
            with pytest.raises(AssertionError):
                pair.check(blobs, ["data"], share=1e-5)
            if phase == caffe.TRAIN:
                pair.backward()
                pair.check(blobs, share=0.06)


@pytest.fixture
def net(tmp_path):
    def make(phase):
        (tmp_path / "net.prototxt").write_text(
            """force_backward: true
            layer { name: "x" type: "Input" top: "x"
                    input_param { shape { dim: [2, 3, 4, 4] } } }
            layer { name: "a" type: "BatchNorm" bottom: "x" top: "a" }
            layer { name: "b" type: "Pooling" bottom: "a" top: "b"
                    pooling_param { kernel_size: 2 } }"""
        )
        return caffe.Net(tmp_path / "net.prototxt", phase)

    return make


def test_what_shared_memory_cannot_do_is_refused(net):
    training, testing = net(caffe.TRAIN), net(caffe.TEST)
    with pytest.raises(caffe.Error, match="no blob 'c' to keep"):
        training.share_memory(["c"])
    for shared in training, testing:
        shared.share_memory()
        shared.forward()
        with pytest.raises(caffe.Error, match="has not kept blob 'a'"):
            shared.forward(start="b")
        shared.forward()
    training.backward()
    with pytest.raises(caffe.Error, match="a forward pass before each"):
        training.backward()
    with pytest.raises(caffe.Error, match="TEST phase has no backward"):
        testing.backward()


def test_a_backward_pass_needs_the_forward_shapes(net):
    training = net(caffe.TRAIN)
    training.backward()  # As in Caffe, it may come first.
    training.forward()
    training.blobs["a"].reshape(1, 3, 4, 4)
    with pytest.raises(caffe.Error, match="'a' has changed its shape"):
        training.backward()


@pytest.mark.parametrize(
    ("phase", "channels", "width", "settings"),
    [
        (caffe.TEST, 2, 9, "kernel_size: [2, 3] stride: 3 pad: [3, 1] dilation: 2"),
        (caffe.TRAIN, 20, 1, "kernel_size: 3 stride: 2 pad: 1"),
    ],
)
def test_shapes_that_onednn_gets_wrong(
    phase, channels, width, settings, tmp_path, monkeypatch
):
    graph = RandomNet(0, smooth=True)
    graph.text = f"""
        layer {{ name: "x" type: "Input" top: "x"
                 input_param {{ shape {{ dim: [1, {channels}, 8, {width}] }} }} }}"""
    for top in "ab":
        graph.text += f"""
        layer {{ name: "{top}" type: "Convolution" bottom: "x" top: "{top}"
                 convolution_param {{ num_output: 7 {settings}
                                      weight_filler {{ type: "xavier" }} }} }}"""
    graph.text += 'layer { name: "y" type: "Eltwise" bottom: ["a", "b"] top: "y" }'
    graph.text += 'layer { name: "bend" type: "ReLU" bottom: "y" top: "y" }'
    graph.outputs = ["y"]
    precision = "precision: BFLOAT16" * (phase == caffe.TRAIN)
    pair = Pair(graph, phase, tmp_path, monkeypatch, "cpu", precision)
    pair.ours.share_memory()
    pair.forward()
    if phase == caffe.TRAIN:
        pair.backward()
    pair.check(["y"], share=0.01)
