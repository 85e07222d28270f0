"""Old names, until their callers have moved."""

from pathlib import Path

from centerloss.data.images import ImageFormat
from centerloss.data.opening import Inputs as Inputs
from centerloss.data.opening import open_data, open_images
from centerloss.data.source import Source

open_inputs = open_images


def open_labelled(path: Path, format: ImageFormat) -> Source:
    return open_data(path, format).pick().compact()
