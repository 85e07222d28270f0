"""Seeded random nets with branches, in-place tops, shared weights and reshapes."""

import random

FILLER = '{ type: "gaussian" std: %g }'


class RandomNet:
    """`text` is the net. It reads `x`, of `shape`, and its outputs are `outputs`."""

    def __init__(self, seed, smooth=False):
        """A smooth net has no bend or maximum, where rounding could change sides."""
        self.draw = draw = random.Random(seed)
        self.smooth = smooth
        channels, side = draw.choice([3, 5, 16, 32]), draw.randint(5, 14)
        self.shape = (draw.randint(4, 9), channels, side, side)
        self.text = f"""layer {{ name: "x" type: "Input" top: "x"
            input_param {{ shape {{ dim: {list(self.shape)} }} }} }}\n"""
        self.layers = []
        self.sizes = {"x": (channels, side)}
        self.outputs = []  # Nothing has read these, so they may be overwritten.
        self.convolve("x")
        moves = [self.convolve, self.chain, self.block, self.pool, self.regroup]
        for _ in range(draw.randint(3, 7)):
            latest = draw.random() < 0.7
            bottom = self.outputs[-1] if latest else draw.choice(list(self.sizes))
            draw.choice([*moves, self.chain, self.block, self.other])(bottom)

    def add(self, kind, bottoms, settings="", size=None, in_place=False, tops=1):
        name = f"{kind}{len(self.layers)}"
        names = [f"{name}_{i}" for i in range(tops)]
        if in_place and bottoms[0] in self.outputs:
            names = bottoms[:1]
        self.text += f'layer {{ name: "{name}" type: "{kind}" '
        self.text += f"bottom: {bottoms} top: {names} {settings} }}\n"
        self.layers.append(name)
        self.outputs = [b for b in self.outputs if b not in bottoms] + names
        self.sizes.update(dict.fromkeys(names, size or self.sizes[bottoms[0]]))
        return names[0]

    def convolve(self, bottom, outputs=None):
        draw, (channels, side) = self.draw, self.sizes[bottom]
        stride = 1 if outputs or side < 6 else draw.choice([1, 1, 2])
        outputs = outputs or draw.choice([6, 16, 32, channels])
        groups = draw.choice([1, 1, 1, 2, channels])
        groups = 1 if channels % groups or outputs % groups else groups
        kernel = draw.choice([1, 3, 3, 5])
        key = f"w{outputs}_{channels // groups}_{kernel}"
        std = (kernel**2 * channels / groups) ** -0.5
        settings = f"""convolution_param {{ num_output: {outputs} group: {groups}
            kernel_size: {kernel} pad: {kernel // 2} stride: {stride}
            bias_term: {draw.randint(0, 1)} weight_filler {FILLER % std}
            bias_filler {FILLER % 0.5} }} """
        settings += draw.choice(["", f'param {{ name: "{key}" }}'])
        size = (outputs, (side - 1) // stride + 1)
        return self.add("Convolution", [bottom], settings, size)

    def chain(self, bottom, other=None):
        draw = self.draw
        in_place = draw.random() < 0.8
        norm = draw.choice(["", "batch_norm_param { use_global_stats: true }"])
        scale = f"""scale_param {{ bias_term: {draw.randint(0, 1)}
            filler {{ type: "uniform" min: 0.5 max: 1.5 }}
            bias_filler {FILLER % 0.5} }}"""
        for kind, settings in [("BatchNorm", norm), ("Scale", scale)]:
            if draw.random() < 0.75:
                bottom = self.add(kind, [bottom], settings, in_place=in_place)
        if other:
            terms = [bottom, *[other] * draw.choice([1, 1, 2])]
            bottom = self.add("Eltwise", draw.sample(terms, len(terms)))
        kind, settings = draw.choice(
            [
                ("ReLU", ""),
                ("ReLU", "relu_param { negative_slope: 0.2 }"),
                ("ReLU", "relu_param { negative_slope: -0.2 }"),
                ("PReLU", f"prelu_param {{ filler {FILLER % 0.3} }}"),
                ("PReLU", "prelu_param { channel_shared: true }"),
            ]
        )
        if self.smooth:
            kind, settings = "TanH", ""
        return self.add(kind, [bottom], settings, in_place=in_place)

    def block(self, bottom):
        self.chain(self.convolve(bottom, self.sizes[bottom][0]), bottom)

    def pool(self, bottom):
        channels, side = self.sizes[bottom]
        kind = "AVE" if self.smooth else self.draw.choice(["MAX", "AVE"])
        stride = self.draw.choice([1, 2]) if side > 5 else 1
        settings = f"""pooling_param {{ pool: {kind} kernel_size: 3 pad: 1
            stride: {stride} round_mode: FLOOR }}"""
        self.add("Pooling", [bottom], settings, (channels, (side - 1) // stride + 1))

    def regroup(self, bottom):
        channels, side = self.sizes[bottom]
        other = self.draw.choice([k for k, v in self.sizes.items() if v[1] == side])
        total = channels + self.sizes[other][0]
        top = self.add("Concat", [bottom, other], size=(total, side))
        if total % 2 == 0:
            top = self.add(
                "ShuffleChannel", [top], "shuffle_channel_param { group: 2 }"
            )
            self.add("Slice", [top], size=(total // 2, side), tops=2)

    def other(self, bottom):
        """Layers that the plan leaves to Caffe."""
        channels, side = self.sizes[bottom]
        if self.draw.random() < 0.5:
            self.add("TanH", [bottom], in_place=True)
            return
        flat = self.add("Flatten", [bottom])
        flat = self.add("Scale", [flat], in_place=True)
        shape = f"reshape_param {{ shape {{ dim: [0, {channels}, {side}, {side}] }} }}"
        self.add("Reshape", [flat], shape)
        del self.sizes[flat]
        self.sizes = {k: v for k, v in self.sizes.items() if "Flatten" not in k}
