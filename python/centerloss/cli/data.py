"""The commands that make data sets."""

from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, given

detector = click.option(
    "--detector",
    type=EXISTING,
    help="YuNet's ONNX file, for --fit face. [default: from Hugging Face]",
)


def reading(command: options.Command) -> options.Command:
    """Add the options that say how to read data."""
    root = click.option(
        "--root", type=EXISTING, help="The folder that a list's paths start in."
    )
    pattern = click.option(
        "--pattern",
        metavar="REGEX",
        help="Finds the class in each file's name, such as '(.+)_\\d+'.",
    )
    label_column = click.option(
        "--label-column",
        metavar="NAME",
        help="A list's column of classes, by its heading or its number from 1.",
    )
    return root(pattern(label_column(command)))


@click.command()
@click.argument("source", type=EXISTING, nargs=-1, required=True)
@click.argument("out", type=PATH)
@click.option("--size", type=options.parse_size, metavar="N|WxH", help="In pixels.")
@click.option("--colour/--grey", "--color/--gray", "colour", default=None)
@click.option(
    "--fit",
    type=click.Choice(["stretch", "crop", "glyph", "face"]),
    help="Stretch to the size, crop the middle, isolate one written character, or find "
    "and align one face. [default: stretch]",
)
@detector
@click.option(
    "--like", type=EXISTING, help="Take a data set's or run's size and classes."
)
@click.option("--level1", is_flag=True, help="Keep GB2312 level 1's 3,755 characters.")
@click.option("--hold-out", type=float, metavar="SHARE", help="Split off OUT/test.")
@click.option(
    "--hold-out-by", type=click.Choice(["images", "classes"]), help="[default: images]"
)
@reading
@click.option("--same-classes", is_flag=True, help="Equal numbers are one class.")
@click.option(
    "--new-classes", is_flag=True, help="Each SOURCE, and --like, has its own classes."
)
@click.option(
    "--relabel", type=EXISTING, help="Apply the labels of an edited suspects.csv."
)
@click.option(
    "--seed", type=click.IntRange(0), help="Of the shuffle and the split. [default: 0]"
)
@click.option("--skip-unreadable", is_flag=True, help="Name bad images and go on.")
@click.option("--workers", type=click.IntRange(1), help="[default: one a core]")
@options.overwrite
def convert(source: tuple[Path, ...], out: Path, **rest: Any) -> None:
    """Turn images into a shuffled LMDB data set.

    SOURCE is a folder or archive of images, a re-ID set as shipped, a list or CSV file,
    an .npz of images or vectors, train.rec, GNT or IDX files, or an LMDB. Size and
    colours follow the images unless given.
    """
    centerloss.convert(source, out, **given(rest))


@click.command("download-mnist")
@click.argument("out", type=PATH)
@click.option("--mirror", metavar="URL", help="Another folder with the four .gz files.")
def download_mnist(out: Path, mirror: str | None) -> None:
    """Fetch all 70,000 MNIST digits, and check them."""
    click.echo(f"MNIST is in {centerloss.download_mnist(out, mirror)}")


COMMANDS = [convert, download_mnist]
