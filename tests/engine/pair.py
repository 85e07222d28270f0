"""One net twice, with the same weights: on the engine, and by Caffe's own layers."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import threadpoolctl

import caffe

# A blob's error, as a share of its length. Caffe's own float sums over a map are off
# by up to 5e-5, and Winograd's transforms by 1e-5.
FLOAT32 = 2e-4
# bfloat16 rounds by 0.2% on average, and Winograd's transforms magnify that five
# times. The errors of a graph's layers add up, and a gradient passes each twice.
BFLOAT16 = {"data": 0.03, "diff": 0.06}


class Differs(AssertionError):
    def __init__(self, field, message):
        super().__init__(message)
        self.field = field


@contextmanager
def pair_of(net, seed, folder, phase=caffe.TRAIN, settings="", device="cpu"):
    """On one to three threads."""
    with threadpoolctl.threadpool_limits(1 + seed % 3, "openmp"):
        yield Pair(net, seed, folder, phase, settings, device)


class Pair:
    def __init__(self, graph, seed, folder, phase, settings, device):
        self.graph, self.device, self.random = (
            graph,
            device,
            np.random.default_rng(seed),
        )
        self.bfloat = "BFLOAT16" in settings
        forced = phase == caffe.TRAIN and not getattr(graph, "tuned", False)
        self.text = f"force_backward: {int(forced)} {settings}\n{graph.text}"
        (folder / "net.prototxt").write_text(self.text)
        caffe.set_mode_cpu()
        caffe.set_random_seed(seed)
        with mock.patch.dict(os.environ, CAFFE_ENGINE="CAFFE"):
            self.theirs = caffe.Net(folder / "net.prototxt", phase)
        self.use_device()
        self.ours = caffe.Net(folder / "net.prototxt", phase)
        for name, blobs in self.theirs.params.items():
            for i, (ours, theirs) in enumerate(
                zip(self.ours.params[name], blobs, strict=True)
            ):
                if name.startswith(("BatchNorm", "LayerNorm")):
                    theirs.data[...] = self.random.uniform(1, 2, theirs.shape)
                if name.startswith("BatchNorm") and i == 0:
                    theirs.data[...] -= 1.5  # The mean.
                ours.data[...] = theirs.data

    def use_device(self):
        caffe.set_mode_gpu() if self.device == "gpu" else caffe.set_mode_cpu()

    def both(self, act):
        caffe.set_mode_cpu()
        act(self.theirs)
        self.use_device()
        act(self.ours)

    def write(self, names, field):
        for name in names:
            values = self.random.standard_normal(self.theirs.blobs[name].shape, "f")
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

    def check(self, blobs=None, fields=("data", "diff"), weights=True):
        """Raises Differs. Values are checked before gradients."""
        for field in fields:
            for name in blobs or self.theirs.blobs:
                self.compare(
                    name, field, self.ours.blobs[name], self.theirs.blobs[name]
                )
            for name, theirs in self.theirs.params.items() if weights else ():
                # A parameter's gradient is a sum whose terms may cancel, as a bias's
                # do before a BatchNorm. Its rounding is that of the terms.
                top = self.theirs.blobs[self.theirs.top_names[name][0]]
                terms = np.linalg.norm(top.diff) if field == "diff" else 0
                for pair in zip(self.ours.params[name], theirs, strict=True):
                    self.compare(f"a parameter of {name}", field, *pair, terms)

    def compare(self, name, field, ours, theirs, terms=0):
        # `read` does not count as a write, which would send the engine another way.
        found = ours.read() if field == "data" else ours.diff
        expected = getattr(theirs, field)
        errors = np.abs(found - expected)
        allowed = BFLOAT16[field] if self.bfloat else FLOAT32
        gap = np.linalg.norm(errors) / (np.linalg.norm(expected) + terms + 1e-30)
        # The length of a large blob would hide one wrong value. But after a TanH or
        # a Clip, bfloat16's worst error goes by the input, which may be far larger.
        if not self.bfloat or not re.search("TanH|Clip", self.text):
            gap = max(gap, errors.max() / (np.abs(expected).max() + terms + 1e-30) / 2)
        if not gap <= allowed:
            message = f"The {field} of {name} is off by {gap:.2g} in\n{self.text}"
            raise Differs(field, message)

    def until_no_kink_is_hit(self, trial):
        """Runs a trial that draws its inputs, and ends with a check.

        If an input of a ReLU or a maximum lies within rounding of the kink, the two
        nets may take different gradients, both right. That depends on the draw, and
        a fault does not. So such a net may draw again, at the same tolerance.
        """
        for left in range(0 if self.graph.smooth else 5, -1, -1):
            self.both(lambda net: net.clear_param_diffs())
            try:
                return trial()
            except Differs as error:
                if error.field == "data" or not left:
                    raise
