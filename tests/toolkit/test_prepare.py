import json
import shutil
import struct
import subprocess
import sys
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image
from samples import encoded, pattern

import centerloss
from centerloss import Error, preparation
from centerloss.data.batches import read_batches, read_pixels
from centerloss.data.images import ImageFormat
from centerloss.data.opening import open_images
from centerloss.preparation import prepare
from centerloss.preparation.prepare import ImageError

GREY = pattern(0, 0)[:12, :, 0]
RAMP = np.tile(np.arange(0, 256, 17), (4, 1))
# What a camera stores under each orientation tag, for an upright picture.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.T,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("tag", STORED)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_every_orientation_is_turned_upright(tmp_path, tag, kind, options):
    exif = Image.Exif()
    exif[0x0112] = tag
    file = tmp_path / "image"
    file.write_bytes(encoded(STORED[tag](GREY), kind, exif=exif, **options))
    assert prepare.inspect(file) == (1, 12, 16, False)
    np.testing.assert_array_equal(ImageFormat(1, 12, 16).load(file)[0], GREY)


def test_alpha_palettes_and_full_depth_give_the_plain_image():
    black_ink = np.dstack([np.zeros((12, 16, 3), np.uint8), 255 - GREY])
    for variant in (
        black_ink,
        GREY[..., None],
        encoded(black_ink),
        encoded(GREY.astype(np.uint16) * 257),
        encoded(GREY.astype(np.float32) / 255, "TIFF"),
        encoded(Image.fromarray(GREY).convert("P"), "GIF"),
    ):
        loaded = ImageFormat(1, 12, 16).load(variant)[0]
        np.testing.assert_allclose(loaded.astype(int), GREY, atol=1)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_view_holds_what_loading_gives(channels):
    format = ImageFormat(channels, 5, 6)
    batch = np.random.default_rng(0).integers(256, size=(2, 5, 6, channels), dtype="B")
    loaded = np.array([format.load(image) for image in batch])
    for images in batch, batch.squeeze():
        np.testing.assert_array_equal(format.view(images), loaded)
        np.testing.assert_array_equal(format.view(images[1]), loaded[1:])
    for other in batch[:0], batch[:, 1:], batch[None], batch / 1, batch.repeat(4, 3):
        assert format.view(other) is None
    assert ImageFormat(channels, 5, 6, "glyph").view(batch) is None


def test_crop_keeps_the_middle():
    wide = np.zeros((4, 40), np.uint8)
    wide[:, 10:30] = 200
    assert (ImageFormat(1, 4, 4, "crop").load(Image.fromarray(wide)) == 200).all()


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("u2", 0, 4095),
        ("u2", 0, 65535),
        ("i4", 0, 255),
        ("f4", 0, 1.001),
        ("f4", 0, 255),
        ("f4", 0, 65535),
        ("f4", -1, 1),
    ],
)
def test_deep_images_share_one_scale(tmp_path, dtype, black, white):
    (tmp_path / "in/a").mkdir(parents=True)
    levels = {"bright": RAMP, "dark": RAMP // 17}
    for name, ramp in levels.items():
        values = (black + ramp / 255 * (white - black)).astype(dtype)
        Image.fromarray(values).save(tmp_path / f"in/a/{name}.tif")
    dataset = centerloss.convert(tmp_path / "in", tmp_path / "out")["all"]
    format = centerloss.Dataset.open(dataset).format
    stored = read_pixels(dataset.source(), [0, 1], format)[:, 0].astype(int)
    np.testing.assert_allclose(sorted(stored, key=np.max), [RAMP // 17, RAMP], atol=1)
    alone = format.load(tmp_path / "in/a/dark.tif")[0]
    np.testing.assert_array_equal(alone, min(stored, key=np.max))


@pytest.mark.parametrize(("low", "high"), [(-23, 2), (-80, 0), (0, 20), (0.2, 0.5)])
def test_floats_use_every_level_of_their_own_range(tmp_path, low, high):
    images = np.linspace(low, high, 4 * 32 * 32, dtype="f4").reshape(4, 32, 32)
    data = centerloss.convert((images, [0, 0, 1, 1]), tmp_path / "out")["all"]
    assert len(np.unique(read_pixels(data.source(), range(4), data.format))) == 256
    assert data.format.load(images[3] + (high - low) / 10).max() == 255


@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_floats_that_hold_bytes_give_those_bytes(tmp_path, scale):
    grey = GREY.clip(30, 200)
    data = centerloss.convert((grey[None] * scale, [0]), tmp_path / "out")["all"]
    stored = read_pixels(data.source(), [0], data.format)
    np.testing.assert_array_equal(stored[0, 0], grey)


@pytest.mark.parametrize("resample", ["opencv", "bicubic"])
@pytest.mark.parametrize("shape", [(50, 70), (9, 11), (8, 10)])
def test_an_image_is_resized_and_then_cropped_once(tmp_path, resample, shape):
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype="B")
    sizes = {"resize_height": 13, "resize_width": 16}
    format = ImageFormat(3, 8, 10, resample=resample, **sizes)
    whole = np.asarray(Image.fromarray(image).resize((16, 13)))
    whole = cv2.resize(image, (16, 13)) if resample == "opencv" else whole
    expected = whole[2:10, 3:13, ::-1].transpose(2, 0, 1).astype(int)
    data = centerloss.convert((image[None], [0]), tmp_path / "out", like=format)["all"]
    for source in (data.source(), open_images([image], format)):
        np.testing.assert_allclose(
            read_pixels(source, [0], format)[0], expected, atol=1
        )
    assert format.view(image) is None


def png_of_16_bit_colour(value):
    def chunk(body):
        size, check = (struct.pack(">I", n) for n in (len(body) - 4, zlib.crc32(body)))
        return size + body + check

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    rows = chunk(b"IDAT" + zlib.compress(struct.pack(">B3H", 0, *[value] * 3)))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND")


def test_a_deep_image_that_would_turn_black_or_white_is_refused():
    eight, twelve = ImageFormat(1, 4, 16), ImageFormat(1, 4, 16, white=4095)
    assert (eight.load(png_of_16_bit_colour(0x8080)) == 128).all()
    for format, image, message in (
        (eight, encoded(RAMP.astype("u2") * 16), "white is unknown"),
        (eight, encoded(RAMP.astype("f4"), "TIFF"), "from 0 to 255"),
        (eight, encoded(np.full((2, 2), np.nan, "f4"), "TIFF"), "not finite"),
        (eight, png_of_16_bit_colour(4095), "12 bits or fewer"),
        (twelve, encoded(RAMP.astype("u2") * 257), "4095 for white"),
    ):
        with pytest.raises(ImageError, match=message):
            format.load(image)


def test_deep_images_of_two_scales_are_refused(tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    Image.fromarray(RAMP.astype("f4") / 255).save(tmp_path / "in/a/1.tif")
    Image.fromarray(RAMP.astype("u2") * 257).save(tmp_path / "in/a/2.tif")
    with pytest.raises(Error, match="one scale"):
        centerloss.convert(tmp_path / "in", tmp_path / "out")


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read_and_a_larger_claim_refused():
    def claiming(width, height):
        """A JPEG's decoder fills in the blocks that the file lacks."""
        small = encoded(Image.new("L", (16, 16), 128), "JPEG")
        size = small.index(b"\xff\xc0") + 5
        return small[:size] + struct.pack(">HH", height, width) + small[size + 4 :]

    limit = Image.MAX_IMAGE_PIXELS
    assert (ImageFormat(1, 8, 8).load(claiming(16320, 12240)) == 128).all()
    with pytest.raises(ImageError, match="500 megapixels"):
        ImageFormat(1, 8, 8).load(claiming(60000, 60000))
    assert limit == Image.MAX_IMAGE_PIXELS  # The caller's own guard still stands.


@pytest.mark.parametrize(
    ("shape", "images"),
    [
        ((16, 16), 1),
        ((16, 16, 1), 1),
        ((16, 16, 3), 1),
        ((5, 16, 16), 5),
        ((5, 16, 16, 1), 5),
        ((5, 3, 16, 16), 5),
    ],
)
def test_an_array_is_one_image_or_a_batch(shape, images):
    format = ImageFormat(3, 16, 16)
    (batch,) = read_batches(open_images(np.full(shape, 9, np.uint8), format), format)
    np.testing.assert_array_equal(batch.pixels, np.full((images, 3, 16, 16), 9))


def test_arrays_and_objects_that_are_no_clear_image_are_refused():
    for images, message in (
        (np.zeros((3, 16, 16), np.uint8), "one colour image or three grey"),
        (np.zeros(16, np.uint8), "shape"),
        (np.zeros((16, 16)), "uint8"),
        ([None], "not NoneType"),
        ([], "no images"),
    ):
        with pytest.raises(Error, match=message):
            open_images(images, ImageFormat(3, 16, 16))


def test_an_unreadable_image_costs_its_batch_nothing_else(tmp_path):
    format = ImageFormat(1, 12, 16)
    source = open_images([GREY, tmp_path / "absent.png", 255 - GREY], format)
    (batch,) = read_batches(source, format, skip_unreadable=True)
    assert batch.rows.tolist() == [0, 2]
    np.testing.assert_array_equal(batch.pixels[:, 0], [GREY, 255 - GREY])
    assert "absent.png: No such file" in batch.unreadable[1]


def test_the_files_stand_alone_and_give_the_stored_pixels_for_each_fit(tmp_path):
    sheet = np.full((90, 70, 3), 220, np.uint8)
    sheet[20:60, 30:34] = sheet[40:44, 15:55] = (30, 20, 90)
    (tmp_path / "in/a").mkdir(parents=True)
    Image.fromarray(sheet).save(tmp_path / "in/a/1.jpg")
    stored = {}
    for fit in ("stretch", "crop", "glyph"):
        data = centerloss.convert(tmp_path / "in", tmp_path / fit, size=16, fit=fit)
        format = data["all"].format
        (tmp_path / f"{fit}.json").write_text(json.dumps({"format": asdict(format)}))
        pixels = read_pixels(data["all"].source(), [0], format)
        stored[fit] = pixels[:, ::-1].transpose(0, 2, 3, 1).tolist()
    for file in preparation.FILES:
        shutil.copy(file, tmp_path)
    script = """if True:
        import json, sys
        sys.modules["centerloss"] = sys.modules["caffe"] = None
        import prepare
        load = lambda fit: prepare.load(["in/a/1.jpg"], fit + ".json").tolist()
        print(json.dumps({fit: load(fit) for fit in sys.argv[1:]}))"""
    command = [sys.executable, "-c", script, *stored]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path)) == stored
    assert stored["stretch"] != stored["crop"] != stored["glyph"]
