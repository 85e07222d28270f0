"""Draw the test digits' features and the centers, after `caffe train`."""

import numpy as np
from matplotlib.figure import Figure

import caffe

weights = "examples/mnist/lenet_iter_1500.caffemodel"
net = caffe.Net("examples/mnist/train_test.prototxt", caffe.TEST, weights=weights)

batches = []
for _ in range(10):
    net.forward()
    batches.append(np.c_[net.blobs["feature"].data, net.blobs["label"].data])
x, y, digits = np.concatenate(batches).T

figure = Figure((5, 4.5), layout="constrained")
axes = figure.add_subplot(aspect=1)
axes.scatter(x, y, 8, digits, cmap="tab10", linewidths=0)
for digit, center in enumerate(net.params["center_loss"][0].data):
    disc = {"boxstyle": "circle,pad=0.15", "facecolor": "white"}
    axes.text(*center, str(digit), ha="center", va="center", bbox=disc)
figure.savefig("examples/mnist/features.png")
