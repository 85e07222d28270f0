"""Small nets with the blocks of the common families, in plain PyTorch."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F

SIZE = 24, 20  # Rows and columns.


class Apply(nn.Module):
    """`function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def unit(inputs, outputs, kernel=1, stride=1, groups=1, then=None, pad=None):
    pad = kernel // 2 if pad is None else pad
    conv = nn.Conv2d(inputs, outputs, kernel, stride, pad, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), then or nn.Identity())


def residual(*layers):
    return Apply(lambda x, inner: x + inner(x), nn.Sequential(*layers))


def excite(channels, bend, gate):
    steps = nn.Conv2d(channels, 4, 1), bend, nn.Conv2d(4, channels, 1), gate
    return Apply(lambda x, f: x * f(x.mean((2, 3), True)), nn.Sequential(*steps))


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def inverted(bend, gate=None, stem=None):
    return nn.Sequential(
        stem or unit(3, 8, 3, 2, then=bend),
        residual(
            unit(8, 16, then=bend),
            unit(16, 16, 5, groups=16, then=bend),
            excite(16, bend, gate) if gate else nn.Identity(),
            unit(16, 8),
        ),
        pooled(),
    )


def tf_efficientnet():
    stem = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), unit(3, 8, 3, 2, pad=0))
    return inverted(nn.SiLU(), nn.Sigmoid(), stem)


def se_resnext():
    def gated(x, gate):
        return x * gate(x.mean((2, 3))).view(x.size(0), -1, 1, 1).expand_as(x)

    gate = nn.Sequential(nn.Linear(8, 3), nn.ReLU(), nn.Linear(3, 8), nn.Sigmoid())
    return nn.Sequential(
        unit(3, 8, 7, 2, then=nn.ReLU()),
        nn.MaxPool2d(3, 2, 1),
        residual(unit(8, 8, 3, groups=4, then=nn.ReLU()), Apply(gated, gate)),
        nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False),
        pooled(),
    )


class ConvNeXtBlock(nn.Module):
    def __init__(self, approximate):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 7, padding=3, groups=8)
        self.mlp = nn.Sequential(
            *(nn.LayerNorm(8, 1e-6), nn.Linear(8, 32)),
            *(nn.GELU(approximate), nn.Linear(32, 8)),
        )
        self.gamma = nn.Parameter(torch.ones(8))

    def forward(self, x):
        y = self.gamma * self.mlp(self.conv(x).permute(0, 2, 3, 1))
        return x + y.permute(0, 3, 1, 2)


def convnext():
    def norm():
        def on_channels(x, f):
            return f(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

        return Apply(on_channels, nn.LayerNorm(8, 1e-6))

    blocks = ConvNeXtBlock("none"), ConvNeXtBlock("tanh")
    tail = nn.AdaptiveAvgPool2d(1), norm(), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), norm(), *blocks, *tail)


def iresnet():
    return nn.Sequential(
        unit(3, 8, 3, 2, then=nn.PReLU(8)),
        residual(nn.BatchNorm2d(8), unit(8, 8, 3, then=nn.PReLU(8)), unit(8, 8, 3)),
        *(nn.BatchNorm2d(8), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(8 * 12 * 10, 6), nn.BatchNorm1d(6)),
    )


def mobilefacenet():
    return nn.Sequential(
        unit(3, 8, 3, 2, then=nn.PReLU(8)),
        unit(8, 8, (12, 10), groups=8, pad=0),
        Apply(lambda x: x.view(x.size(0), -1)),
        *(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), Apply(F.normalize)),
    )


def shufflenet():
    def block(x, branch):
        left, right = x.chunk(2, 1)
        n, c, h, w = (x := torch.cat([left, branch(right)], 1)).shape
        return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)

    blocks = (Apply(block, unit(6, 6, 3, then=nn.LeakyReLU(0.1))) for _ in range(2))
    return nn.Sequential(unit(3, 12, 3, 2), *blocks, Apply(lambda x: x.mean((2, 3))))


def densenet():
    inner = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, 1, 2, 2))
    grow = Apply(lambda x, f: torch.cat([x, f(x)], 1), inner)
    return nn.Sequential(unit(3, 8, 3), grow, nn.AvgPool2d(2), pooled())


def inception():
    def block(x, wide):
        mean = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        return torch.cat([wide(x), mean[:, 1:6]], 1)

    return nn.Sequential(
        unit(3, 8, 3, then=nn.Mish()),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        Apply(block, unit(8, 4, (1, 7), pad=(0, 3))),
        nn.AdaptiveMaxPool2d(1),
    )


def vit():
    def tokens(x):
        return x.flatten(2).transpose(1, 2)

    def attend(x, qkv):
        return x + F.scaled_dot_product_attention(*qkv(x[:, None]).chunk(3, -1))[:, 0]

    attention = Apply(attend, nn.Linear(8, 24))
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), Apply(tokens), attention, nn.LayerNorm(8)
    )


FAMILIES = {
    "mobilenet_v2": lambda: inverted(nn.ReLU6()),
    "mobilenet_v3": lambda: inverted(nn.Hardswish(), nn.Hardsigmoid()),
    "spelled_out": lambda: inverted(
        Apply(lambda x: x * F.relu6(x + 3) / 6), Apply(lambda x: F.relu6(x + 3) / 6)
    ),
    "efficientnet": lambda: inverted(nn.SiLU(), nn.Sigmoid()),
    **{f.__name__: f for f in (tf_efficientnet, se_resnext, convnext, iresnet)},
    **{f.__name__: f for f in (mobilefacenet, shufflenet, densenet, inception)},
}


def made(build):
    """With no scale at 1 and no bias at 0, where a mistake would not show."""
    torch.manual_seed(0)
    net = build().eval()
    for name, values in net.state_dict().items():
        if values.ndim == 1:
            values.uniform_(
                *(-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 2)
            )
    return net


def to_onnx(net, path, opset=20, dynamo=False, batch=None, **more):
    """With `batch`, the file takes that many images only."""
    if batch is None and dynamo:
        more["dynamic_shapes"] = ({0: torch.export.Dim("N")},)
    elif batch is None:
        more["dynamic_axes"] = {"x": {0: "N"}}
    images = (torch.zeros(batch or 2, 3, *SIZE),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"opset_version": opset, "dynamo": dynamo, "verbose": False}
        torch.onnx.export(net, images, path, input_names=["x"], **options, **more)
    return path
