"""What is done to each random net. As a script: `random_cases.py CASE FIRST END`."""

import os
import random
import sys
import tempfile
from pathlib import Path

from pair import pair_of
from random_nets import RandomConvolution, RandomGraph

import caffe

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def precision(seed):
    return "precision: BFLOAT16" * (seed % 2 and caffe._caffe.has_bfloat16())


@case
def convolution(seed, folder, device):
    net = RandomConvolution(seed)
    for phase in caffe.TRAIN, caffe.TEST:
        with pair_of(net, seed, folder, phase, precision(seed), device) as pair:
            pair.ours.share_memory()
            pair.forward()
            if phase == caffe.TRAIN:
                pair.backward()
            pair.check(["x", *net.outputs])


@case
def every_blob(seed, folder, device):
    with pair_of(RandomGraph(seed), seed, folder, device=device) as pair:

        def trial():
            for images in None, 2:  # The gradients add up, as under iter_size.
                pair.forward(images)
                pair.backward()
                pair.check()
            pair.backward()  # Once more, which spoils the gradient of Caffe's Scale.
            pair.check(weights=False)

        pair.until_no_kink_is_hit(trial)


@case
def shared_memory(seed, folder, device):
    bfloat = precision(seed)
    graph = RandomGraph(seed, smooth=bool(bfloat))
    settings = bfloat + " debug_info: true" * (seed % 8 == 2)
    with pair_of(graph, seed, folder, settings=settings, device=device) as pair:
        keep = random.Random(seed).sample(list(pair.ours.blobs), 2)
        # In Caffe a Flatten's top is its bottom's array, which in-place layers change.
        for layer, tops in pair.ours.top_names.items():
            if layer.startswith("Flatten") and tops[0] in keep:
                keep += pair.ours.bottom_names[layer]
        pair.ours.share_memory(keep)
        if seed % 8 == 4:  # As `caffe time` and NCCL have.
            pair.ours.after_forward(lambda layer: None)
            pair.ours.after_backward(lambda layer: None)

        def trial(images):
            pair.forward(images)
            pair.backward()
            pair.check(["x", *keep, *graph.outputs])

        for images in None, None, None, 2:  # A CUDA graph runs from the second on.
            pair.until_no_kink_is_hit(lambda images=images: trial(images))


@case
def partial_passes(seed, folder, device):
    with pair_of(RandomGraph(seed), seed, folder, device=device) as pair:
        names, draw = list(pair.theirs._layer_names), random.Random(seed)

        def cut():
            at = draw.randrange(1, len(names))
            return names[at - 1 : at + 1]

        def trial(forward, backward):
            pair.forward()
            if forward:
                pair.both(lambda net: net.forward(end=forward[0]))
                pair.check(pair.theirs.top_names[forward[0]], ["data"])
                pair.both(lambda net: net.forward(start=forward[1]))
            pair.write(pair.graph.outputs, "diff")
            pair.both(lambda net: net.backward(end=backward[1]))
            pair.check(pair.theirs.top_names[backward[0]])
            pair.write(pair.theirs.bottom_names[backward[1]], "diff")
            pair.both(lambda net: net.backward(start=backward[0]))
            pair.check()

        for cuts in (None, cut()), (cut(), cut()):
            pair.until_no_kink_is_hit(lambda cuts=cuts: trial(*cuts))


@case
def edited_blobs(seed, folder, device):
    with pair_of(RandomGraph(seed), seed, folder, device=device) as pair:
        edited = random.Random(seed).sample(list(pair.theirs.blobs), 3)
        # A view that a script has held since before the pass writes uncounted.
        held = [net.blobs[edited[0]].data for net in (pair.ours, pair.theirs)]

        def trial():
            pair.forward()
            pair.write(edited[1:], "data")
            if device == "gpu":  # As in any Caffe, a card must be told.
                held[:] = [n.blobs[edited[0]].data for n in (pair.ours, pair.theirs)]
            for view in held:
                view[:, ::2] *= -0.5
            pair.backward()
            pair.check()

        pair.until_no_kink_is_hit(trial)


@case
def inference(seed, folder, device):
    graph, shared = RandomGraph(seed), seed % 4 < 3
    with pair_of(graph, seed, folder, caffe.TEST, precision(seed), device) as pair:
        blobs = graph.outputs if shared else None
        if shared:
            pair.ours.share_memory()
        for images in 1, 4, 1:
            pair.forward(images)
            pair.check(blobs, ["data"])
        held = []
        for net in pair.ours, pair.theirs:
            held.append(net.params[graph.layers[0]][0].data)
            for name in list(net.params)[1:]:
                net.params[name][0].data[...] *= 0.9
        for _ in range(2):  # The second time, nothing tells the net of the write.
            if device == "gpu":  # As in any Caffe, a card must be told.
                held[0] = pair.ours.params[graph.layers[0]][0].data
            for array in held:
                array *= -1
            pair.forward()
            pair.check(blobs, ["data"])


def run_case(name, seeds, folder, device="cpu"):
    for seed in seeds:
        try:
            CASES[name](seed, folder, device)
        except Exception as error:
            error.add_note(f"To repeat it: python {__file__} {name} {seed} {seed + 1}")
            raise


if __name__ == "__main__":
    caffe.log_to_file(os.devnull)
    with tempfile.TemporaryDirectory() as scratch:
        run_case(sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3])), Path(scratch))
