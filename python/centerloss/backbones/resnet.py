"""ResNet (He et al., 2016) as PyTorch has it, under its names, so its weights fit."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from centerloss.backbones.base import Array, Backbone, Builder, Pretrained
from centerloss.errors import Error

_DEFAULTS = {
    "width": 64,
    "feature_width": 0,
    "loss_weight": 0.001,
    "epochs": 8,
    "batch_size": 32,
    "rate": 0.01,
    "drop_at": (0.75,),
}
# The settings of timm and of transformers that change a ResNet and not its tensors.
_PLAIN = {
    "model_args": {},
    "hidden_act": "relu",
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
}
_PART = re.compile(r"_(conv\d|bn\d|downsample_[01])(_scale)?$")  # Of a block.


class ResNet(Backbone):
    strided = True
    blocks: ClassVar[tuple[int, ...]]  # In each stage.
    bottleneck: ClassVar[bool]

    def add(self, build: Builder, image: Any) -> Any:
        top = build.convolution("conv1", image, build.width, 7, 2)
        top = build.relu("relu1", build.batch_norm("bn1", top))
        window = {"kernel_size": 3, "stride": 2, "pad": 1, "round_mode": "FLOOR"}
        top = build.add("pool1", "Pooling", top, pool="MAX", **window)
        for stage, depth in enumerate(self.blocks):
            inner = build.width << stage
            for block in range(depth):
                stride = 1 if block else (1, 2, 2, build.last_stride)[stage]
                # The stride is on the 3x3 convolution, not as first on the 1x1.
                if self.bottleneck:
                    convs = [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
                else:
                    convs = [(inner, 3, stride), (inner, 3, 1)]
                project = not block and (self.bottleneck or stage > 0)
                name = f"layer{stage + 1}_{block}"
                top = _block(build, name, top, convs, stride if project else 0)
        return build.feature(build.average(top))

    def from_pytorch(
        self,
        tensors: Mapping[str, Array],
        config: Mapping[str, Any],
        channels: int,
    ) -> Pretrained:
        import numpy as np

        # Some ResNets have a plain one's tensors, and compute something else with them.
        odd = [key for key, plain in _PLAIN.items() if config.get(key, plain) != plain]
        kind = str(config.get("architecture", self.name))
        if not re.fullmatch(r"(\w+_)?resnet\d+(_v1b)?", kind):
            odd.append(kind)
        weights = _by_layer({_torchvision_name(k): v for k, v in tensors.items()})
        if odd or not weights.get("conv1"):
            reason = odd[0] if odd else "it has no conv1"
            raise Error(f"it is not a plain ResNet ({reason})")
        blocks = {_PART.sub("", name) for name in weights if name.startswith("layer")}
        stages = enumerate(self.blocks, 1)
        ours = {f"layer{stage}_{i}" for stage, depth in stages for i in range(depth)}
        if other := blocks ^ ours:
            raise Error(f"it is another kind of ResNet: only one has {min(other)}")
        first, mean, scale = weights["conv1"][0].astype(np.float32), None, None
        if {"mean", "std"} <= (told := config.get("pretrained_cfg", {})).keys():
            means, scales = (
                255 * np.array(told["mean"]),
                1 / 255 / np.array(told["std"]),
            )
            scale = float(np.median(scales))
            first = first * (scales / scale)[:, None, None]
            mean = means[::-1].tolist() if channels == 3 else [float(means.mean())]
        # Caffe's order is B, G, R. Summed filters see grey as they saw it in all three.
        first = first[:, ::-1] if channels == 3 else first.sum(axis=1, keepdims=True)
        return Pretrained(weights | {"conv1": [first]}, mean, scale)


class ResNet18(ResNet):
    name = "resnet18"
    defaults = _DEFAULTS | {"weights": "timm/resnet18.tv_in1k"}
    blocks, bottleneck = (2, 2, 2, 2), False


class ResNet50(ResNet):
    name = "resnet50"
    defaults = _DEFAULTS | {"weights": "timm/resnet50.tv_in1k"}
    blocks, bottleneck = (3, 4, 6, 3), True


def _block(
    build: Builder,
    name: str,
    bottom: Any,
    convs: list[tuple[int, int, int]],
    project: int,
) -> Any:
    """`project` is the stride of the shortcut's convolution, or 0 for none."""
    top = shortcut = bottom
    for i, shape in enumerate(convs, 1):
        top = build.convolution(f"{name}_conv{i}", top, *shape)
        top = build.batch_norm(f"{name}_bn{i}", top)
        if i < len(convs):
            top = build.relu(f"{name}_relu{i}", top)
    if project:
        side = f"{name}_downsample"
        shortcut = build.convolution(f"{side}_0", bottom, convs[-1][0], 1, project)
        shortcut = build.batch_norm(f"{side}_1", shortcut)
    return build.relu(f"{name}_relu", build.add(name, "Eltwise", top, shortcut))


def _by_layer(tensors: Mapping[str, Array]) -> dict[str, list[Array]]:
    import numpy as np

    modules: dict[str, dict[str, Array]] = {}
    for key, values in tensors.items():
        module, _, kind = key.rpartition(".")
        modules.setdefault(module.replace(".", "_"), {})[kind] = values
    weights = {}
    for name, own in modules.items():
        if {"running_mean", "running_var"} <= own.keys():
            # Caffe stores sums of the statistics, and what to divide them by.
            weights[name] = [own["running_mean"], own["running_var"], np.ones(1)]
            name += "_scale"
        weights[name] = [own[kind] for kind in ("weight", "bias") if kind in own]
    return weights


def _torchvision_name(key: str) -> str:
    """The name that timm and torchvision give to a tensor of transformers' ResNet."""
    match = re.fullmatch(
        r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\."
        r"(?:layer\.(\d)|(shortcut)))\.(convolution|normalization)\.(\w+)",
        key,
    )
    if match is None:
        return key
    stage, block, index, shortcut, module, kind = match.groups()
    is_norm = module == "normalization"
    if shortcut:
        name = f"downsample.{int(is_norm)}"
    else:
        name = f"{'bn' if is_norm else 'conv'}{int(index or 0) + 1}"
    return (f"layer{int(stage) + 1}.{block}." if stage else "") + f"{name}.{kind}"
