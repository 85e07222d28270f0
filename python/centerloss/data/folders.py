"""Old names, until their callers have moved."""

import os
from pathlib import Path


def walk(folder: Path) -> list[tuple[Path, list[str]]]:
    return sorted((Path(top), sorted(names)) for top, _, names in os.walk(folder))
