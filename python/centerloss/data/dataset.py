"""A data set: a Caffe LMDB of Datum records, with `dataset.json` and an index."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from centerloss.data import index, records
from centerloss.data.images import AnyImage, ImageFormat
from centerloss.data.source import NO_CAMERA, PARTS, WHOLE, Labels, Rows, Source
from centerloss.errors import Error
from centerloss.files import Kind, OutputFolder, PathLike, read_json, write_json

MARKER = "dataset.json"
_KEYS = ("classes", "counts", "format", "mean", "std", "skipped")
_FOLDERS = ("", *(f"{part}/" for part in PARTS))
KIND = Kind(
    "data set",
    marker=tuple(folder + MARKER for folder in _FOLDERS),
    keys=_KEYS,
    version1=tuple(
        folder + name
        for folder in _FOLDERS
        for name in (MARKER, "data.mdb", "lock.mdb")
    ),
)


@dataclass(frozen=True)
class Dataset:
    """What `convert` wrote. Label i stands for `classes[i]`."""

    path: Path
    classes: list[str]
    counts: list[int]  # Images of each class.
    format: ImageFormat
    mean: list[float]  # Of each channel, on the scale 0 to 255.
    std: float  # Over all channels, about their means.
    skipped: dict[str, int]  # What the source held that is not here, by reason.
    classless: int = 0  # A gallery's junk and distractors.
    stored_digest: str = ""  # Format version 1 has none, and no index.
    numbering: list[str] | None = None  # See seen.py. Format version 2 began without.

    @classmethod
    def open(cls, path: PathLike) -> "Dataset":
        folder = Path(path).resolve()
        OutputFolder(folder, KIND).recover()
        if not folder.exists():
            raise Error(f"{path} does not exist")
        if not (folder / MARKER).is_file():
            if parts := _part_folders(folder):
                raise Error(
                    f"{path} has parts; name one, such as {path}/{parts[0].name}"
                )
            raise Error(
                f"{path} is not a converted data set; make one with "
                f"`centerloss convert {path} OUT`"
            )
        stored = read_json(folder / MARKER, *_KEYS)
        try:
            stored["format"] = ImageFormat(**stored["format"])
            if len(stored["classes"]) != len(stored["counts"]):
                raise TypeError("its classes and counts differ in number")
        except TypeError as error:
            raise Error(f"{folder / MARKER} is damaged: {error}") from error
        values = [stored[key] for key in _KEYS]
        values += [stored.get("classless", 0), stored.get("digest", "")]
        return cls(folder, *values, stored.get("numbering"))  # type: ignore[call-arg]

    def __len__(self) -> int:
        return self._records

    def __fspath__(self) -> str:
        return str(self.path)

    def save(self) -> None:
        keys = *_KEYS, "classless", "digest", "numbering"
        content = {key: getattr(self, key) for key in keys}
        write_json(self.path / MARKER, content | {"format": asdict(self.format)}, 3)

    @property
    def labels(self) -> Labels:
        return self._index.labels

    @property
    def hashes(self) -> index.Hashes:
        """Of each record's pixels."""
        return self._index.hashes

    @cached_property
    def digest(self) -> str:
        """Equal for two sets only if their classes, records and order are."""
        return self.stored_digest or index.digest(
            self.classes, self.labels, self.hashes
        )

    def source(self) -> Source:
        def read(rows: Rows) -> Iterator[AnyImage]:
            for datum in records.datums_at(self.path, rows):
                yield records.image_of(datum, self.path, self.format)

        labels, _, cameras, origin = self._index
        known = self.classes, labels, origin, read, cameras, np.zeros(len(labels), bool)
        source = Source(str(self.path), *known, format=self.format, prepared=True)
        return source.numbered_as(self._numbering)

    def check_trainable(self) -> None:
        if len(self.classes) > 1 and max(self.counts) < 2:
            raise Error(
                "each class of the training set has only one image, so there is "
                "nothing to learn. If its labels are row numbers or file names, give "
                "the class in a column, a folder or a --pattern"
            )

    @cached_property
    def _records(self) -> int:
        return sum(self.counts) + self.classless

    @cached_property
    def _index(self) -> index.Index:
        if self.stored_digest:
            found = index.read_index(self.path, len(self))
        else:
            found = _version1_index(self.path)
        if len(found.labels) != len(self) or found.labels.max() >= len(self.classes):
            raise Error(f"the records of {self.path} are not those of its {MARKER}")
        return found

    def _numbering(self) -> list[str]:
        known = self.numbering
        return [self.digest, *(_unrecorded_numbering(self) if known is None else known)]


def find_datasets(path: PathLike) -> dict[str, Dataset]:
    """What `convert` wrote in `path`, by part."""
    if is_converted(path) and not Path(path, MARKER).is_file():
        parts = _part_folders(Path(path))
        return {folder.name: Dataset.open(folder) for folder in parts}
    return {WHOLE: Dataset.open(path)}


def is_converted(path: PathLike) -> bool:
    OutputFolder(Path(path), KIND).recover()
    return Path(path, MARKER).is_file() or bool(_part_folders(Path(path)))


def _part_folders(path: Path) -> list[Path]:
    return [path / part for part in PARTS if (path / part / MARKER).is_file()]


# What sets of earlier releases lack is made up on reading, and never written: a set
# may be shared, or on a read-only disk.


def _version1_index(folder: Path) -> index.Index:
    pairs = ((d.label, index.hash_bytes(d.data)) for d in records.all_datums(folder))
    table = np.fromiter(pairs, [("label", np.int32), ("hash", np.uint64)])
    cameras = np.full(len(table), NO_CAMERA, np.int32)
    return index.Index(
        table["label"], table["hash"], cameras, lambda n: f"{folder}#{n}"
    )


def _unrecorded_numbering(data: Dataset) -> list[str]:
    """`convert` began each part's class list with that of the train part beside it."""
    folder = data.path.with_name("train")
    if data.path.name not in PARTS or not (folder / MARKER).is_file():
        return []
    train = Dataset.open(folder)
    return [train.digest] if data.classes[: len(train.classes)] == train.classes else []
