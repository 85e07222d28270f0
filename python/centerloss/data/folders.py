"""Image files, labelled by the folders they lie in or by a Caffe list file."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from centerloss.data.images import SUFFIXES
from centerloss.data.source import Sample, Source, natural_order
from centerloss.errors import Error

# The label is what follows the last separator, so that paths may hold spaces.
_LIST_LINE = re.compile(r'"?(.+?)"?[\s,;|]+"?([-+]?\d{1,30})(?:\.0*)?"?')

# These mark folders whose pictures are our own plots, and no class's images.
_OUR_OUTPUT = {"solver.prototxt", "compare.json", "evaluation.json"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that an operating system leaves behind."""
    return name.startswith(".") or name.lower() in (
        "__macosx",
        "@eadir",
        "desktop.ini",
        "thumbs.db",
    )


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def walk(
    folder: Path, above: tuple[Path, ...] = ()
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its file names, in natural order, following links."""
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    with os.scandir(folder) as scan:
        is_folder = {e.name: e.is_dir() for e in scan if not is_litter(e.name)}
    if above and not _OUR_OUTPUT.isdisjoint(is_folder):
        return
    names = sorted(is_folder, key=natural_order)
    yield folder, [name for name in names if not is_folder[name]]
    for name in names:
        if is_folder[name]:
            yield from walk(folder / name, (*above, real))


def image_files(folder: Path) -> Iterator[Path]:
    for parent, names in walk(folder):
        yield from (parent / name for name in names if is_image(name))


def open_folders(root: Path) -> Source:
    """Each folder that holds images is a class, named by its path below `root`."""

    def class_of(folder: Path) -> str:
        # macOS stores accents decomposed; the same name must match from anywhere.
        return unicodedata.normalize("NFC", folder.relative_to(root).as_posix())

    def samples() -> Iterator[Sample]:
        for folder, names in walk(root):
            if (label := class_of(folder)) in counts:
                yield from (Sample(label, folder / n) for n in names if is_image(n))

    counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for folder, names in walk(root):
        images = sum(map(is_image, names))
        skipped["files without an image extension"] += len(names) - images
        if folder == root:
            skipped["images outside any class folder"] += images
        elif images:
            counts[class_of(folder)] += images
    if not counts:
        raise Error(
            f"{root} has no class folders with images; put each class's images in a "
            "folder of its own"
        )
    return Source(counts, samples, +skipped)


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list, without blank rows, comments and empty cells."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, raw in enumerate(file, 1):
                if "\0" in raw:
                    raise UnicodeError
                line = raw.strip().strip(",;").strip()
                if line and not line.startswith("#"):
                    yield number, line
    except UnicodeError:
        raise Error(f"{path} is not UTF-8 text; if it is a list, save it so") from None


def open_list(path: Path, root: Path | None = None) -> Source:
    """Lines of "image label", with the images relative to `root` or to the list."""
    base = root or path.parent

    def parse(line: str) -> Sample | None:
        if match := _LIST_LINE.fullmatch(line):
            name = match[1].replace("\\", "/")
            # Caffe joins the root and the name as text, so "/a.png" is common.
            for file in (base / name, base / name.lstrip("/")):
                if os.path.isfile(file):
                    return Sample(str(int(match[2])), file)
        return None

    def samples() -> Iterator[Sample]:
        started = False
        for number, line in text_lines(path):
            if sample := parse(line):
                started = True
                yield sample
            elif started or any(map(is_image, re.split(r'[\s,;|"]', line))):
                raise Error(
                    f"{path}, line {number}: {line[:200]!r} is not an existing image "
                    f"and then a whole number. Images are looked for in {base}; "
                    "`convert --root` names another folder"
                )

    counts = Counter(sample.label for sample in samples())
    if not counts:
        raise Error(f"{path} has no lines of the form 'image.png 3'")
    return Source(counts, samples)
