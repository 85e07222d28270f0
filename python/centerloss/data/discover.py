"""Old names, until their callers have moved."""

from pathlib import Path

from centerloss.data.opening import open_data
from centerloss.data.readers.splits import divide
from centerloss.data.source import Source
from centerloss.data.survey import suggest_format as suggest_format


def open_source(path: Path) -> Source:
    return open_data(path).pick()


def find_splits(path: Path) -> dict[str, Path]:
    return {k: path / v for k, v in divide(p.name for p in path.glob("[!.]*")).items()}


def pick_split(path: Path, *preferred: str) -> Path:
    splits = find_splits(path)
    return next((splits[name] for name in preferred if name in splits), path)
