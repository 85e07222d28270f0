"""Finding a written character in a photo."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from centerloss.data.images import ImageFormat
from centerloss.data.index import hash_bytes
from centerloss.preparation.prepare import ImageError
from centerloss.preparation.prepare_glyph import isolate

PHOTOS = runpy.run_path(Path(__file__).parents[2] / "examples/hccr/photos.py")
FORMAT = ImageFormat(1, 32, 32, "glyph")
# Strokes as (x, y, x, y ...): like 王, 八, 心, 二 and 回.
CHARACTERS = [
    [(8, 8, 70, 4), (14, 40, 66, 38), (3, 76, 77, 72), (40, 8, 38, 74)],
    [(30, 10, 22, 50, 3, 72), (48, 4, 56, 46, 77, 70)],
    [(8, 36, 3, 56), (24, 30, 32, 66, 62, 68), (42, 14, 48, 28), (68, 26, 77, 42)],
    [(16, 14, 62, 10), (3, 54, 77, 50)],
    [(6, 6, 74, 4, 72, 74, 8, 76, 6, 6), (28, 28, 52, 27, 51, 52, 29, 53, 28, 28)],
]


def sample(strokes, zoom=1):
    """Black on white, cropped to its strokes."""
    canvas = Image.new("L", (80 * zoom, 80 * zoom))
    for stroke in strokes:
        ImageDraw.Draw(canvas).line([v * zoom for v in stroke], 255, 4 * zoom)
    return 255 - np.asarray(canvas.crop(canvas.getbbox()))


@pytest.mark.parametrize("kind", ["none", *PHOTOS["CLUTTER"], "desk rules shadow"])
def test_the_character_is_found_among_clutter(kind):
    random = np.random.default_rng(0)
    for strokes in CHARACTERS:
        photo, box = PHOTOS["photograph"](sample(strokes), kind.split(), random)
        found, _ = isolate(Image.open(io.BytesIO(photo)), 0)
        assert PHOTOS["overlap"](np.array(found), box) > 0.8
        seen, clean = (FORMAT.load(each).ravel() for each in (photo, sample(strokes)))
        assert np.corrcoef(seen, clean)[0, 1] > 0.75


def sheet(*corners, ground=225):
    page = Image.new("L", (640, 480), ground)
    for corner in corners:
        page.paste(
            20, corner, ImageOps.invert(Image.fromarray(sample(CHARACTERS[0], 2)))
        )
    return page


def drawn(page, shape, *places, **style):
    for place in places:
        getattr(ImageDraw.Draw(page), shape)(place, **style)
    return page


RULES = [(0, y, 640, y + 12) for y in range(30, 480, 70)]
DESK = (0, 0, 640, 0, 640, 20, 30, 35, 0, 480)


@pytest.mark.parametrize(
    "page",
    [
        drawn(sheet((240, 160)), "polygon", DESK, fill=60),
        drawn(sheet((240, 160)), "polygon", (640, 300, 640, 480, 420, 480), fill=120),
        drawn(sheet((240, 160)), "ellipse", (520, 60, 538, 78), fill=0),
        drawn(sheet((240, 160)), "line", *RULES, fill=120, width=2),
        ImageOps.invert(drawn(sheet((240, 160)), "polygon", DESK, fill=10)),
    ],
    ids=["desk", "shadow", "blot", "rules", "blackboard"],
)
def test_clutter_without_grain_leaves_the_box_as_it_was(page):
    np.testing.assert_allclose(
        isolate(page, 0)[0], isolate(sheet((240, 160)), 0)[0], atol=3
    )


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (sheet(), "no strokes"),
        (drawn(sheet(), "polygon", DESK, fill=60), "no strokes"),
        (drawn(sheet(), "line", *RULES, fill=120, width=2), "no strokes"),
        (drawn(sheet(), "ellipse", (300, 200, 314, 214), fill=0), "only specks"),
        (sheet((30, 40), (440, 280)), "more than one"),
        (drawn(sheet((540, 200)), "line", *RULES, fill=120), "into the edge"),
    ],
    ids=["blank", "desk", "rules", "speck", "two", "cut off"],
)
def test_a_photo_without_one_whole_character_is_refused(page, message):
    with pytest.raises(ImageError, match=message):
        FORMAT.load(page)


def clean_images():
    for strokes in CHARACTERS:
        for zoom, margin in ((1, 0), (3, 0), (3, 8), (2, 200)):
            pixels = np.pad(sample(strokes, zoom), margin, constant_values=255)
            yield from (pixels, 255 - pixels, pixels // 2 + 100)


def test_clean_images_give_the_pixels_that_released_runs_were_trained_on():
    """The hash is of what release 0.2.0 gives."""
    pixels = np.array([FORMAT.load(image) for image in clean_images()])
    assert hash_bytes(pixels) == 4780992746207305184
