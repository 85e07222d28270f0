"""Write synthetic GNT zips: GB2312 level 1 from a font, distorted. Not handwriting.

Usage: python synthetic.py FONT OUT.zip WRITERS [FIRST_WRITER]
"""

import struct
import sys
import zipfile

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 112


def level1_tags() -> list[bytes]:
    tags = (bytes((a, b)) for a in range(0xB0, 0xD8) for b in range(0xA1, 0xFF))
    return [tag for tag in tags if tag <= b"\xd7\xf9"]


def draw(font: ImageFont.FreeTypeFont, tag: bytes) -> Image.Image:
    strokes = Image.new("L", (SIDE, SIDE))
    middle = (SIDE / 2, SIDE / 2)
    ImageDraw.Draw(strokes).text(middle, tag.decode("gbk"), 255, font, "mm")
    return strokes


def record(tag: bytes, strokes: Image.Image, random: np.random.Generator) -> bytes:
    corners = np.array([0, 0, 0, SIDE, SIDE, SIDE, SIDE, 0]) + random.normal(0, 6, 8)
    bent = strokes.transform(
        strokes.size, Image.Transform.QUAD, corners.tolist(), Image.Resampling.BILINEAR
    )
    bent = bent.crop(bent.getbbox())
    pixels = (255 - np.asarray(bent) * random.uniform(0.6, 0.9)).astype(np.uint8)
    header = struct.pack("<I2sHH", 10 + pixels.size, tag, *bent.size)
    return header + bytes(pixels)


def main(font_file: str, out: str, writers: str, first: str = "0") -> None:
    font = ImageFont.truetype(font_file, 76)
    glyphs = {tag: draw(font, tag) for tag in level1_tags()}
    with zipfile.ZipFile(out, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for writer in range(int(first), int(first) + int(writers)):
            random = np.random.default_rng(writer)
            records = (record(tag, image, random) for tag, image in glyphs.items())
            archive.writestr(f"{writer:04}-s.gnt", b"".join(records))


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
