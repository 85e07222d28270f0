"""A list or CSV file with an image on each row, and perhaps its class."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from centerloss.data.readers import reid
from centerloss.data.readers.request import Request
from centerloss.data.readers.splits import divide, part_of
from centerloss.data.readers.tables import (
    Listing,
    heading,
    numbered_lines,
    read_listing,
    whole_number,
)
from centerloss.data.source import JUNK, PARTS, UNLABELLED, Parts, Source
from centerloss.errors import Error

_CLASS = re.compile(
    "(label|class|identity|person|subject|category|target|character|vehicle)"
    "(s|es|id|index|idx|name)?|pid|name|y"
)
_ROLES = {
    "camera": re.compile("cam|camera|camid|cameraid"),
    "part": re.compile("split|part|partition|set|subset|dataset|usage|phase"),
}
_NO_LABEL = re.compile(r"[-+.,\d\s]*|[-+.,\d]+e[-+]?\d+|nan|#?n/?a|null|none|\?", re.I)


def open_list(path: Path, request: Request) -> Parts | None:
    """None if no line of the file names an image."""
    lines = numbered_lines(path.open("rb"), path)
    listing = read_listing(lines, path, [request.root or path.parent])
    if listing is None:
        return None
    if len(listing.images) > 1:
        raise Error(f"{path} has several images on a row; for pairs, use --pairs")
    if path.suffix == ".lst" and listing.images == [2] and not listing.header:
        listing = listing._replace(header=["row", "label", "image"])  # MXNet's.
    files = listing.columns[listing.images[0]]
    named = reid.read_names(files)
    images = Source.of_images(files, str(path))
    return label_by_columns(images, listing, request, named)


def label_by_columns(
    images: Source, listing: Listing, request: Request, named: reid.Names | None = None
) -> Parts:
    """`images` has a record for each row of `listing`."""
    roles = find_roles(listing, request, needs_class=named is None)
    labels: list[Any] = [UNLABELLED] * len(images)
    cameras = None
    if "class" in roles:
        labels = _class_names(listing, roles["class"], request.labelled)
    if "camera" in roles and request.labelled:
        cameras = _read(
            listing, roles["camera"], _camera, "the camera {} has no number"
        )
        labels = [JUNK if label == "-1" else label for label in labels]
    source = images.labelled(labels, cameras)
    if named:
        source = named.apply(source, labels if "class" in roles else None)
    cells = listing.columns[roles["part"]] if "part" in roles else []
    if len(set(cells)) < 2 or not request.labelled:
        return Parts.whole(source)
    problem = f"the part {{}} is not one of {', '.join(PARTS)}"
    words = np.array(
        _read(listing, roles["part"], lambda c: part_of(c) or None, problem)
    )

    def open_part(word: str) -> Source:
        return source.select(words == word).compact()

    if not (parts := divide(np.unique(words).tolist())):
        raise Error(
            f"{source.name}: the parts must be two or more of {', '.join(PARTS)}"
        )
    return Parts(source.name, {k: partial(open_part, v) for k, v in parts.items()})


def find_roles(listing: Listing, request: Request, needs_class: bool) -> dict[str, int]:
    """The columns of the "class", the "camera" and the "part", where there are any."""
    others, roles = listing.others, {}
    if (wanted := request.label_column) is not None:
        places = [c for c, name in others.items() if name and name == heading(wanted)]
        places = places or [c for c in others if str(c + 1) == wanted]
        if len(places) != 1:
            raise _ask(
                listing, f"--label-column {wanted} names no one column of labels"
            )
        roles["class"] = places[0]
        del others[places[0]]
    for role, pattern in _ROLES.items():
        for place in [c for c, name in others.items() if pattern.fullmatch(name)][:1]:
            roles[role] = place
            del others[place]
    if "class" not in roles and (others or needs_class):
        with request.finding_classes():
            roles["class"] = _class_column(listing, others)
    return roles


def may_have_role(name: str, place: int, request: Request) -> bool:
    known = (p.fullmatch(heading(name)) for p in (_CLASS, *_ROLES.values()))
    wanted = heading(request.label_column or "id") in (heading(name), str(place + 1))
    return wanted or any(known)


def _class_column(listing: Listing, others: dict[int, str]) -> int:
    if not others:
        raise listing.fault(0, "the image has no class; add a column of labels")
    plain = [c for c, name in others.items() if _CLASS.fullmatch(name)]
    plain = plain if listing.header else list(others)
    if exact := [c for c in plain if others[c] in ("label", "labels")]:
        plain = exact
    elif plain:  # An "id" that repeats is no row number, and may be the identity.
        ids = [c for c, name in others.items() if name == "id"]
        plain += [c for c in ids if len(set(listing.columns[c])) < len(listing.lines)]
    columns = [listing.columns[place] for place in plain]
    # Columns such as class_id and class_name may divide the rows in the same way.
    counts = {len(set(zip(*columns, strict=True))), *(len(set(c)) for c in columns)}
    if not plain or len(counts) > 1 or (len(plain) > 1 and not listing.header):
        how_many = "several columns could be" if plain else "no column is called"
        raise _ask(listing, f"{how_many} the class")
    return min(plain, key=lambda c: whole_number(listing.columns[c][0]) is not None)


def _ask(listing: Listing, problem: str) -> Error:
    names = [listing.header[c] if n else str(c + 1) for c, n in listing.others.items()]
    listed = ", ".join(names[:20])
    return listing.fault(0, f"{problem}; pass --label-column with one of: {listed}")


def _read(
    listing: Listing, column: int, meaning: Callable[[str], Any], problem: str
) -> list[Any]:
    """The `meaning` of each cell. One that has none is a `problem`."""
    cells = listing.columns[column]
    meanings = {cell: meaning(cell) for cell in dict.fromkeys(cells)}
    for cell, meant in meanings.items():
        if meant is None:
            raise listing.fault(cells.index(cell), problem.format(repr(cell)))
    return [meanings[cell] for cell in cells]


def _class_names(listing: Listing, column: int, needed: bool) -> list[Any]:
    """Each class spelled one way: 7, 007 and 7.0 are one, if all are numbers."""
    cells = listing.columns[column]
    words = [cell for cell in set(cells) if whole_number(cell) is None]
    numbered = all(map(_NO_LABEL.fullmatch, words))
    spellings: dict[str, str] = {}

    def meaning(cell: str) -> str | int | None:
        number = whole_number(cell) if numbered else None
        if number is not None:
            return str(number)
        if numbered or not cell:
            return None if needed else UNLABELLED
        name = class_name(cell)
        # Single letters of either case are classes of their own in handwriting.
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 2 and needed:
            raise listing.fault(
                cells.index(cell),
                f"the labels {other!r} and {name!r} differ only in case; spell one "
                "class one way, and two apart",
            )
        return name

    problem = "the label {} is neither a whole number nor a name"
    return _read(listing, column, meaning, problem)


def class_name(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _camera(cell: str) -> int | None:
    number = whole_number(re.sub(r"^[^\d+-]+", "", cell))
    return number if number is not None and 0 <= number < 2**31 else None
