"""Images as a net sees them: after detection, cropping and resizing."""

from pathlib import Path

from PIL import Image

from centerloss.data.batches import read_batches
from centerloss.data.images import ImageFormat
from centerloss.data.source import Source
from centerloss.errors import Error
from centerloss.files import Kind, replacing, write_json

MARKER = "shown.json"
KIND = Kind("folder of prepared images", MARKER)


def write_pictures(source: Source, format: ImageFormat, out: Path) -> None:
    """Write NUMBER-NAME.png for each readable record, in place of the last such."""
    if format.is_vector:
        raise Error("the model takes vectors, so there is no picture to show")
    origins, digits = {}, len(str(len(source)))
    with replacing(out, KIND, overwrite=True) as stage:
        for batch in read_batches(source, format, skip_unreadable=True):
            for row, bgr in zip(batch.rows.tolist(), batch.pixels, strict=True):
                stem = Path(source.origin(row)).stem[:48]
                name, rgb = (
                    f"{row + 1:0{digits}}-{stem}.png",
                    bgr[::-1].transpose(1, 2, 0),
                )
                Image.fromarray(rgb if len(bgr) == 3 else bgr[0]).save(stage / name)
                origins[name] = source.origin(row)
        write_json(stage / MARKER, {"origins": origins})
