"""How well a run reads its test characters from simulated photos.

    python examples/hccr/photos.py RUN test.gnt --count 250 --seed 1

Each sample is laid on paper, at a random size and place, under uneven light and with
grain and JPEG's loss. The rows of the table add one kind of clutter, and then a mix.
"""

import argparse
import io
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

import centerloss
from centerloss.data.images import Record
from centerloss.data.readers.gnt import read_records
from centerloss.data.source import Source
from centerloss.preparation import prepare_glyph

CLUTTER = ("shadow", "desk", "rules", "specks")
WIDTH, HEIGHT = 800, 600
ROWS, COLUMNS = np.ogrid[:HEIGHT, :WIDTH]
Box = NDArray[np.int64]  # Left, top, right, bottom.


def photograph(
    sample: NDArray[np.uint8], clutter: Collection[str], random: np.random.Generator
) -> tuple[bytes, Box]:
    """A JPEG file, and where the strokes are in it."""
    zoom = random.uniform(90, 330) / max(sample.shape)
    size = np.maximum(np.array(sample.shape[::-1]) * zoom, 1).astype(int)
    strokes = Image.fromarray(255 - sample).resize(
        tuple(size), Image.Resampling.BICUBIC
    )
    corner = random.integers(70, np.array([WIDTH, HEIGHT]) - size - 70)
    ink = Image.new("L", (WIDTH, HEIGHT))
    ink.paste(strokes, tuple(corner))
    box = np.array(ink.point(lambda level: 255 * (level > 90)).getbbox())
    darkness = random.uniform(0.5, 0.95)
    light = 1 - np.asarray(ink, np.float32) / 255 * darkness
    if "rules" in clutter:
        light *= 1 - _rules(random) * random.uniform(0.15, 0.6)
    if "specks" in clutter:
        light *= 1 - _specks(box, random) * random.uniform(0.5, 0.95)
    if "desk" in clutter:
        for side in random.permutation(4)[: random.integers(1, 4)]:
            angle = side * np.pi / 2 + random.uniform(-0.15, 0.15)
            wood = np.sin(_along(angle + 1) / random.uniform(1, 6)) * 0.08 + 1
            beyond = _beyond(angle, box, random.uniform(0.3, 0.98))
            light = np.where(beyond > 0, wood * random.uniform(0.1, 0.7), light)
    if "shadow" in clutter:
        # Over a corner or an edge, or across the character; straight or with a corner.
        angle = random.uniform(0, 2 * np.pi)
        beyond = _beyond(angle, box, random.uniform(-0.6, 0.9))
        if random.random() < 0.4:
            beyond = np.minimum(beyond, _beyond(angle + np.pi / 2, box, -0.3))
        shade = (beyond / random.choice([1, 4, 15, 60]) + 0.5).clip(0, 1)
        light = light * (1 - shade * random.uniform(0.25, 0.6))
    light = light * (
        1 - random.uniform(0, 0.3) * (_along(random.uniform(0, 7)) / 1000 + 0.5)
    )
    exact = Image.fromarray((light * random.uniform(170, 250)).astype(np.uint8))
    soft = np.asarray(exact.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1))))
    grain = random.standard_normal(soft.shape, np.float32) * random.uniform(1, 5)
    file = io.BytesIO()
    Image.fromarray((soft + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG")
    return file.getvalue(), box


def _along(angle: float) -> NDArray[np.float64]:
    """Each pixel's distance from the middle, in one direction."""
    x, y = COLUMNS - WIDTH / 2, ROWS - HEIGHT / 2
    return np.asarray(x * np.cos(angle) + y * np.sin(angle))


def _beyond(angle: float, box: Box, share: float) -> NDArray[np.float64]:
    """The distance past a line a `share` of the way from `box` to the frame."""
    along = _along(angle)
    start = along[box[1] : box[3], box[0] : box[2]].max()
    return np.asarray(along - start - share * (along.max() - start))


def _rules(random: np.random.Generator) -> NDArray[np.float64]:
    """Lines or squares, tilted, converging and a little bent."""
    spacing, width = random.uniform(45, 200), random.uniform(1, 3.5)
    angle, drawn = random.uniform(-0.15, 0.15), np.zeros((HEIGHT, WIDTH))
    for turn in (np.pi / 2, 0)[: 1 + (random.random() < 0.3)]:
        across, along = _along(angle + turn), _along(angle + turn + np.pi / 2) / 400
        across = across * (1 + random.uniform(-0.04, 0.04) * along)
        across += random.uniform(-3, 3) * along**2 + random.uniform(0, spacing)
        distance = np.abs(across % spacing - spacing / 2)
        drawn = np.maximum(drawn, (width / 2 + 0.5 - distance).clip(0, 1))
    return drawn


def _specks(box: Box, random: np.random.Generator) -> NDArray[np.float32]:
    """Up to eight, anywhere outside the character's box."""
    specks = Image.new("L", (WIDTH, HEIGHT))
    for _ in range(random.integers(1, 9)):
        place, radii = random.uniform(0, [WIDTH, HEIGHT]), random.uniform(1, 7, 2)
        if (place < box[:2]).any() or (place > box[2:]).any():
            ImageDraw.Draw(specks).ellipse([*(place - radii), *(place + radii)], 255)
    return np.asarray(specks, np.float32) / 255


def overlap(first: Box, second: Box) -> float:
    """Intersection over union."""
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    both = sides.clip(0).prod()
    return float(both / (sum(np.prod(b[2:] - b[:2]) for b in (first, second)) - both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("gnt", type=Path)
    parser.add_argument("--count", type=int, default=250)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    model, random = centerloss.Model(options.run), np.random.default_rng(options.seed)
    with options.gnt.open("rb") as file:
        records = [(c, r.values) for c, r in read_records(file, file.name) if c]
    records = [
        records[row] for row in random.permutation(len(records))[: options.count]
    ]

    def is_read(image: NDArray[np.uint8], character: str) -> bool:
        """A record is only resized, as in training, and not searched again."""
        return model.predict(Source.of_images([Record(image)]))[0][0].name == character

    clean = np.mean([is_read(sample, character) for character, sample in records])
    print(f"The samples themselves: {clean:.1%} right")
    print(f"{'clutter':8}{'right':>8}{'refused':>9}{'wrongly cropped':>17}")
    for kind in ("none", *CLUTTER, "mixed"):
        right = refused = wrong = 0
        for character, sample in records:
            mix = random.choice(CLUTTER, random.integers(2, 5), replace=False)
            photo, box = photograph(sample, mix if kind == "mixed" else [kind], random)
            picture = Image.open(io.BytesIO(photo))
            try:
                found, strokes = prepare_glyph.isolate(picture, model.run.format.ink)
            except ValueError:
                refused += 1
                continue
            wrong += overlap(np.array(found), box) < 0.7
            right += is_read(np.asarray(strokes), character)
        shares = np.array([right, refused, wrong]) / len(records)
        print("{:8}{:8.1%}{:9.1%}{:17.1%}".format(kind, *shares), flush=True)


if __name__ == "__main__":
    main()
