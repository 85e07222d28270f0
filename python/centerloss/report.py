"""Where notices and progress go: the `centerloss` logger, and bars on a terminal."""

import logging
from typing import NoReturn

from tqdm import tqdm

log = logging.getLogger("centerloss")


def progress(title: str, total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        unit=unit,
        disable=None,
        leave=False,
        dynamic_ncols=True,
    )
