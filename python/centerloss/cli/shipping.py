"""The commands that bring a model in, and take one out."""

from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.data import detector
from centerloss.cli.options import EXISTING, PATH, Numbers, given


def _mean(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or Path(text).suffix.lower() in (".binaryproto", ".npy"):
        return text
    return Numbers(float).convert(text, option, context)


@click.command("import")
@click.argument("files", type=PATH, nargs=-1, required=True, metavar="MODEL...")
@click.argument("run", type=PATH)
@click.option(
    "--feature",
    metavar="NAME",
    help="The feature's blob or tensor.  [default: an ONNX file's only output]",
)
@click.option(
    "--token", type=click.IntRange(0), help="Which of a transformer's tokens to take."
)
@click.option(
    "--size",
    type=options.parse_size,
    metavar="N|WxH",
    help="The size that the net takes, in place of the model's own.",
)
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
@click.option(
    "--rgb/--bgr",
    default=None,
    help="The order of the colours that the net takes.  [default: bgr for Caffe]",
)
@click.option(
    "--fit",
    type=click.Choice(["stretch", "crop", "face"]),
    help="How images are brought to the size.  [default: stretch]",
)
@detector
@click.option(
    "--resample",
    type=click.Choice(["bilinear", "bicubic", "opencv"]),
    help="The resizing filter.  [default: bilinear; opencv for a Caffe data layer]",
)
@click.option(
    "--classes", type=EXISTING, help="A data set, or a file with a name on each line."
)
@options.overwrite
def import_model(files: tuple[Path, ...], run: Path, **rest: Any) -> None:
    """Make the folder RUN from a net that was trained elsewhere.

    MODEL is an ONNX file, timm/NAME, or a Caffe net's prototxt and then its caffemodel.
    The size, mean and scale are the model's, as far as it gives them. Its classifier
    and centers come along, if it has any.
    """
    from centerloss.interchange.pretrained import import_timm, is_timm

    if len(files) == 1 and is_timm(str(files[0])):
        import_timm(str(files[0]), run, **given(rest))
    elif missing := [file for file in files if not file.is_file()]:
        raise click.UsageError(f"there is no file {missing[0]}")
    elif len(files) == 1 and files[0].suffix.lower() not in (
        ".prototxt",
        ".caffemodel",
    ):
        centerloss.import_onnx(files[0], run, **given(rest))
    elif len(files) != 2:
        raise click.UsageError("give an ONNX file, or a prototxt and a caffemodel")
    elif rest["feature"] is None or rest["token"] is not None:
        raise click.UsageError("a Caffe net needs --feature, and takes no --token")
    else:
        centerloss.import_model(files[0], files[1], run, **given(rest))


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("out", type=PATH)
@click.option("--onnx/--no-onnx", default=True, help="Write model.onnx.")
@click.option(
    "--input",
    type=click.Choice(["uint8", "float"]),
    help="The graph takes bytes as NHWC, or floats as NCHW.  [default: uint8]",
)
@click.option(
    "--int8",
    type=EXISTING,
    metavar="DATA",
    help="Also write model.int8.onnx, quantized on these typical images.",
)
@click.option("--fp16", is_flag=True, help="Also write model.fp16.onnx.")
@click.option("--threshold", type=float, help="In place of the calibrated one.")
@options.weights
@options.overwrite
def export(run: Path, out: Path, weights: Path | None, **rest: Any) -> None:
    """Write a model for ONNX runtimes and for Caffe 1.0."""
    centerloss.Model(run, weights=weights).export(out, **given(rest))
    click.echo(f"See {out}")


COMMANDS = [import_model, export]
