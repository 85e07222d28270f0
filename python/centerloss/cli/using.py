"""The commands that put a model to use."""

import sys
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss import summary
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, Numbers, given


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("data", type=EXISTING)
@click.option("--out", type=PATH, help="[default: RUN/evaluation-<DATA's name>]")
@click.option(
    "--pairs", type=EXISTING, help="An LFW-style pairs.txt of images in DATA."
)
@click.option("--new-classes", is_flag=True, help="Treat known class names as new too.")
@click.option("--fars", type=Numbers(float), help="[default: 0.01,0.001,0.0001]")
@options.weights
@options.gpu
@options.overwrite
def evaluate(
    run: Path,
    data: Path,
    out: Path | None,
    weights: Path | None,
    gpu: bool,
    **rest: Any,
) -> None:
    """Score a run on trained or new classes.

    DATA is anything that convert reads or wrote. Classes are matched by name.
    """
    if out is None:
        name = data.resolve().name + ("-pairs" if rest["pairs"] else "")
        out, rest["overwrite"] = run / f"evaluation-{name}", True
    model = centerloss.Model(run, weights=weights, gpu=gpu)
    click.echo(
        summary.evaluation_text(centerloss.evaluate(model, data, out, **given(rest)))
    )
    click.echo(f"See {out}")


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option("--out", type=PATH, default="features.npy", show_default=True)
@options.weights
@options.gpu
@options.overwrite
def embed(
    run: Path, images: tuple[Path, ...], out: Path, overwrite: bool, **rest: Any
) -> None:
    """Write the features of images to a .npy file.

    IMAGES are files, folders or data sets. A .json file beside it names the rows.
    """
    rows = centerloss.Model(run, **rest).embed_to(images, out, overwrite)
    click.echo(f"Wrote {rows:,} rows to {out}, named in {out.with_suffix('.json')}")


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(1), default=1, help="Classes for each image."
)
@click.option(
    "--gallery",
    type=EXISTING,
    help="Choose among this data's classes, by nearest mean.",
)
@options.weights
@options.gpu
def predict(
    run: Path, images: tuple[Path, ...], top: int, gallery: Path | None, **rest: Any
) -> None:
    """Name the class of each image.

    Prints the image, the class, its probability and the distance to its center.
    """
    from tqdm import tqdm

    model = centerloss.Model(run, **rest)
    centers = model.compute_centers(gallery) if gallery else None
    for ranked in model.predictions(images, top, centers):
        for image, name, probability, distance in ranked:
            chance = "-" if probability is None else f"{probability:.4f}"
            line = f"{image}\t{name}\t{chance}\t{distance:.4g}"
            (tqdm.write if sys.stdout.isatty() else print)(line)


COMMANDS = [evaluate, embed, predict]
