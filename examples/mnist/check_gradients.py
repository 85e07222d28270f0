"""Check every gradient of the training net against finite differences."""

import caffe

net = caffe.Net("examples/mnist/train_test.prototxt", caffe.TRAIN)

# A center adds no gradient until its first batch has placed it.
net.forward()
net.backward()

for (layer, blob), error in caffe.check_gradients(net).items():
    print(f"{layer:14}{blob:28}{error:.1e}")
