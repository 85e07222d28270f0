"""Python layers for the tests, which Caffe imports by name."""

import caffe


class Doubler(caffe.Layer):
    def setup(self, bottom, top):
        self.first_bottom = bottom[0]

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        if self.param_str:
            raise KeyError(self.param_str)
        top[0].data[...] = 2 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff
