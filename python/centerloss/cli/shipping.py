"""The commands that bring a model in, and take one out."""

from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, Numbers, given


def _mean(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or Path(text).suffix.lower() in (".binaryproto", ".npy"):
        return text
    return Numbers(float).convert(text, option, context)


@click.command("import")
@click.argument("prototxt", type=EXISTING)
@click.argument("caffemodel", type=EXISTING)
@click.argument("run", type=PATH)
@click.option("--feature", required=True, metavar="BLOB", help="The feature's blob.")
@click.option("--size", type=options.parse_size, metavar="N|WxH", help="In pixels.")
@click.option(
    "--resize",
    type=options.parse_size,
    metavar="N|WxH",
    help="Bring images to this size first, and then cut out their middle.",
)
@click.option(
    "--mean",
    metavar="LIST|FILE",
    callback=_mean,
    help="One number, one for each channel, or a mean image.",
)
@click.option(
    "--scale",
    type=Numbers(float),
    help="One number, or one for each channel. The input is (pixel - mean) * scale.",
)
@click.option("--rgb", is_flag=True, help="The net takes R, G, B, and not B, G, R.")
@click.option(
    "--fit",
    type=click.Choice(["stretch", "crop"]),
    help="How images are brought to the size.  [default: stretch]",
)
@click.option(
    "--resample",
    type=click.Choice(["bilinear", "bicubic", "opencv"]),
    help="The resizing filter.  [default: bilinear; opencv for a Caffe data layer]",
)
@click.option(
    "--classes", type=EXISTING, help="A data set, or a file with a name on each line."
)
@options.overwrite
def import_model(prototxt: Path, caffemodel: Path, run: Path, **rest: Any) -> None:
    """Make the folder RUN from a Caffe net that was trained elsewhere.

    The size, mean and scale are the prototxt's, as far as it gives them. The net's
    classifier and centers come along, if it has any.
    """
    centerloss.import_model(prototxt, caffemodel, run, **given(rest))


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("out", type=PATH)
@click.option("--onnx/--no-onnx", default=True, help="Write model.onnx.")
@click.option("--threshold", type=float, help="In place of the calibrated one.")
@options.weights
@options.overwrite
def export(run: Path, out: Path, weights: Path | None, **rest: Any) -> None:
    """Write a model for ONNX runtimes and for Caffe 1.0."""
    centerloss.Model(run, weights=weights).export(out, **given(rest))
    click.echo(f"See {out}")


COMMANDS = [import_model, export]
