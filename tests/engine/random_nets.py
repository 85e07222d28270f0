"""Seeded random nets, and single convolutions, at the sizes that users have."""

import random

FILLER = '{ type: "gaussian" std: %g }'
KINKED = [
    ("ReLU", ""),
    ("ReLU", ""),
    ("ReLU", "relu_param { negative_slope: 0.2 }"),
    ("ReLU", "relu_param { negative_slope: -0.2 }"),
    ("PReLU", f"prelu_param {{ filler {FILLER % 0.3} }}"),
    ("PReLU", "prelu_param { channel_shared: true }"),
    ("Clip", "clip_param { min: -0.5 max: 1.5 }"),
    ("HardSwish", ""),
]
SMOOTH = [
    ("TanH", ""),
    ("GELU", ""),
    ("GELUTanh", ""),
    ("Swish", "swish_param { beta: 1.5 }"),
    ("ReLU", "relu_param { negative_slope: 1 }"),
]


class Net:
    """`text` is the net. It reads `x`, of `shape`, and its outputs are `outputs`."""

    smooth = True  # It has no kink or maximum, where rounding could change sides.

    def __init__(self, shape):
        self.shape, self.layers = shape, []
        self.text = f"""layer {{ name: "x" type: "Input" top: "x"
            input_param {{ shape {{ dim: {list(shape)} }} }} }}\n"""
        self.sizes = {"x": shape[1:3]}
        self.outputs = []  # Nothing has read these, so they may be overwritten.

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


class RandomConvolution(Net):
    """Two convolutions of one shape. The second adds to the first's result in
    inference, and the first to the second's gradient in training."""

    MOST_PRODUCTS = 2e7  # Caffe's own layer must take only milliseconds.

    def __init__(self, seed):
        draw = random.Random(seed)
        while True:
            shape, settings, products = self.draw_shape(draw)
            if 0 < products < self.MOST_PRODUCTS:
                break
        super().__init__(shape)
        tops = [self.add("Convolution", ["x"], settings) for _ in range(2)]
        self.add("Eltwise", tops)

    @staticmethod
    def draw_shape(draw):
        def pair(*choices):
            return (
                [draw.choice(choices) for _ in "hw"]
                if odd
                else [draw.choice(choices)] * 2
            )

        odd = draw.random() < 0.3  # Otherwise as in common nets.
        groups, inputs, outputs = draw.choice([
            (1, draw.choice([1, 3, 4]), draw.choice([8, 16, 24, 32, 64, 21])),
            (1, draw.randint(1, 140), draw.randint(1, 140)),
            (1, 16 * draw.randint(1, 8), 16 * draw.randint(1, 8)),
            (draw.choice([3, 8, 16, 24, 58, 72, 96, 144]), 1, 1),
            (draw.choice([2, 3, 4, 8, 32]), *pair(1, 2, 3, 4, 8, 16, 20)),
        ])  # fmt: skip
        kernel = pair(1, 1, 2, 3, 3, 3, 3, 4, 5, 5, 7, 11)
        stride, dilation = pair(1, 1, 1, 1, 2, 2, 3, 4), pair(*[1] * 8, 2, 2, 3, 6)
        spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
        pad = [
            draw.choice([0, s // 2, s // 2, draw.randint(0, s * odd)]) for s in spans
        ]
        size = pair(*(draw.randint(1, most) for most in (8, 16, 40, 100, 100)))
        images = draw.choice([1, 1, 2, 3, 4, 8, 13])
        products = images * groups * inputs * outputs
        for i in 0, 1:
            room = size[i] + 2 * pad[i] - spans[i]
            products *= kernel[i] * max(room // stride[i] + 1, 0)
        std = (kernel[0] * kernel[1] * inputs) ** -0.5
        settings = f"""convolution_param {{ num_output: {groups * outputs}
            group: {groups} kernel_size: {kernel} stride: {stride} pad: {pad}
            dilation: {dilation} bias_term: {draw.randint(0, 1)}
            weight_filler {FILLER % std} bias_filler {FILLER % 0.5} }}"""
        return (images, groups * inputs, *size), settings, products


class RandomGraph(Net):
    """Branches, in-place tops, shared weights and reshapes.

    Some graphs are fine-tuned: layers are frozen and branches stopped at random.
    The others have `force_backward`, which overrules both.
    """

    def __init__(self, seed, smooth=False):
        self.draw = draw = random.Random(seed)
        self.tuned, large = draw.random() < 0.4, draw.random() < 0.12
        # Of a million values, some always lie within rounding of a kink.
        self.smooth = smooth or large or draw.random() < 0.15
        self.widths = [3, 6, 8] if large else [3, 5, 6, 16, 32]
        side = draw.randint(30, 100) if large else draw.randint(5, 14)
        images = draw.randint(2, 3) if large else draw.randint(4, 9)
        super().__init__((images, draw.choice(self.widths), side, side))
        self.convolve("x")
        moves = [self.convolve, self.pool, self.regroup, self.excite, self.other]
        for _ in range(draw.randint(3, 7)):
            latest = draw.random() < 0.7
            bottom = self.outputs[-1] if latest else draw.choice(list(self.sizes))
            draw.choice([*moves, *[self.chain, self.block] * 2])(bottom)
        head = f"inner_product_param {{ num_output: 16 weight_filler {FILLER % 0.1} }}"
        for output in list(self.outputs) if self.tuned else ():
            super().add("InnerProduct", [output], head + " loss_weight: 1")

    def add(self, kind, bottoms, settings="", *rest, **named):
        if self.tuned and self.draw.random() < (0.4 if len(bottoms) > 1 else 0.06):
            settings += f" propagate_down: {[self.draw.randint(0, 1) for _ in bottoms]}"
        learns = (
            kind in ("Convolution", "Scale", "PReLU", "LayerNorm") and len(bottoms) == 1
        )
        if (
            self.tuned
            and learns
            and "param { name" not in settings
            and self.draw.random() < 0.3
        ):
            settings += " param { lr_mult: 0 }"
        return super().add(kind, bottoms, settings, *rest, **named)

    def convolve(self, bottom, outputs=None):
        draw, (channels, side) = self.draw, self.sizes[bottom]
        stride = 1 if outputs or side < 6 else draw.choice([1, 1, 2])
        outputs = outputs or draw.choice([*self.widths, channels, channels])
        groups = draw.choice([1, 1, 1, 2, channels])
        groups = 1 if channels % groups or outputs % groups else groups
        kernel, dilation = draw.choice([1, 3, 3, 5]), draw.choice([1, 1, 1, 2])
        key = f"w{outputs}_{channels // groups}_{kernel}"
        filler = FILLER % (kernel**2 * channels / groups) ** -0.5
        if kernel == 1 and groups == channels:
            # A lone weight near 0 leaves less beside the bias than bfloat16 can hold,
            # and a BatchNorm then magnifies what is left.
            filler = '{ type: "uniform" min: 0.5 max: 1.5 }'
        settings = f"""convolution_param {{ num_output: {outputs} group: {groups}
            kernel_size: {kernel} pad: {kernel // 2 * dilation} stride: {stride}
            dilation: {dilation} bias_term: {draw.randint(0, 1)}
            weight_filler {filler} bias_filler {FILLER % 0.5} }} """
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
        kind, settings = draw.choice(SMOOTH if self.smooth else KINKED + SMOOTH[1:2])
        return self.add(kind, [bottom], settings, in_place=in_place)

    def excite(self, bottom):
        """Squeeze-and-excite."""
        channels = self.sizes[bottom][0]
        mean = self.add(
            "Pooling", [bottom], "pooling_param { pool: AVE global_pooling: true }"
        )
        dense = f"""inner_product_param {{ num_output: {channels}
            weight_filler {FILLER % 0.5} }}"""
        scores = self.add("InnerProduct", [mean], dense)
        gate = self.add(
            "Sigmoid" if self.smooth else self.draw.choice(["Sigmoid", "HardSigmoid"]),
            [scores],
        )
        self.add("Scale", [bottom, gate], "scale_param { axis: 0 }")
        for vector in mean, scores, gate:
            del self.sizes[vector]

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
        """LayerNorm, and layers that the engine leaves to Caffe."""
        channels, side = self.sizes[bottom]
        if channels > 4 and self.draw.random() < 0.4:
            self.add("LayerNorm", [bottom], "layer_norm_param { eps: 0.1 }")
            return
        if self.draw.random() < 0.5:
            self.add("TanH", [bottom], in_place=True)
            return
        flat = self.add("Flatten", [bottom])
        flat = self.add("Scale", [flat], in_place=True)
        shape = f"reshape_param {{ shape {{ dim: [0, {channels}, {side}, {side}] }} }}"
        self.add("Reshape", [flat], shape)
        del self.sizes[flat]
        self.sizes = {k: v for k, v in self.sizes.items() if "Flatten" not in k}
