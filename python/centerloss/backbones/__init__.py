"""The nets that turn an image into a feature, one small file each.

It imports neither Caffe nor NumPy until a net is built, so `--help` stays quick.
"""

from centerloss.backbones.base import Backbone
from centerloss.backbones.convnet import ConvNet
from centerloss.backbones.lenet import LeNetPlusPlus
from centerloss.backbones.mlp import Mlp
from centerloss.backbones.resnet import ResNet18, ResNet50

ALL: dict[str, Backbone] = {
    each.name: each
    for each in (ConvNet(), LeNetPlusPlus(), ResNet18(), ResNet50(), Mlp())
}
