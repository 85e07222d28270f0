"""The commands that put a model to use."""

import sys
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.data import reading
from centerloss.cli.options import EXISTING, PATH, Command, Numbers, given
from centerloss.evaluation import summary
from centerloss.report import log

_SUSPECTS_PRINTED = 10


def with_model(command: Command) -> Command:
    """The argument and options that `_model` takes out again."""
    return click.argument("run", type=EXISTING)(options.weights(options.gpu(command)))


def _model(arguments: dict[str, Any]) -> Any:
    keys = ("run", "weights", "gpu")
    return centerloss.Model(**{key: arguments.pop(key) for key in keys})


def class_names(command: Command) -> Command:
    for flag, text in (
        ("--same-classes", "Numbered classes are the trained ones with those numbers."),
        ("--new-classes", "The classes are new, even those with a trained one's name."),
    ):
        command = click.option(flag, is_flag=True, help=text)(command)
    return command


@click.command()
@with_model
@click.argument("data", type=EXISTING)
@click.option("--out", type=PATH, help="[default: RUN/evaluation-<DATA's name>]")
@click.option("--pairs", type=EXISTING, help="A list of pairs of images in DATA.")
@click.option("--gallery", type=EXISTING, help="Rank these for each image of DATA.")
@class_names
@click.option("--include-trained", is_flag=True, help="Score what was trained on too.")
@click.option("--fars", type=Numbers(float), help="[default: 0.01,0.001,0.0001]")
@reading
@options.overwrite
def evaluate(data: Path, out: Path | None, overwrite: bool, **rest: Any) -> None:
    """Score a run on classes, on queries and a gallery, or on pairs.

    DATA is anything that convert reads or wrote. Classes are matched by name.
    """
    from centerloss.evaluation.evaluate import evaluate_into_run

    model = _model(rest)
    if out is None:
        result, out = evaluate_into_run(model, data, **given(rest))
    else:
        result = centerloss.evaluate(
            model, data, out, overwrite=overwrite, **given(rest)
        )
    click.echo(f"{summary.evaluation_text(result)}\nSee {out}")


@click.command()
@with_model
@click.argument("data", type=EXISTING)
@click.option("--out", type=PATH, default="suspects", show_default=True)
@reading
@options.overwrite
def suspects(data: Path, out: Path, **rest: Any) -> None:
    """Rank the images of DATA by how likely their labels are to be wrong."""
    found = centerloss.find_suspects(_model(rest), data, out, **given(rest))
    rows = [["image", "label", "cosine", "nearest other class", "cosine"]]
    for image, label, nearest, to_label, to_nearest in found[:_SUSPECTS_PRINTED]:
        cells = image, label, f"{to_label:.3f}", nearest, f"{to_nearest:.3f}"
        rows.append(list(map(summary.field, cells)))
    click.echo(summary.table(rows))
    click.echo(f"See {out} for all {len(found):,}, and pictures of the first")


@click.command()
@with_model
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option("--out", type=PATH, default="features.npy", show_default=True)
@reading
@options.overwrite
def embed(images: tuple[Path, ...], out: Path, **rest: Any) -> None:
    """Write the features of images to a .npy file.

    IMAGES are files, folders or data sets. A .json file beside it names the rows.
    """
    from centerloss.inference.feature_file import write_features

    rows, unreadable = write_features(_model(rest), images, out, **given(rest))
    click.echo(f"Wrote {rows:,} rows to {out}, named in {out.with_suffix('.json')}")
    if unreadable:
        raise click.ClickException(
            f"rows of NaN, for unreadable images: {unreadable:,}"
        )


@click.command()
@with_model
@click.argument("images", type=EXISTING, nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(1), default=1, help="Classes for each image."
)
@click.option(
    "--gallery", type=EXISTING, help="What enrol wrote, or images to enrol for now."
)
@click.option(
    "--far",
    type=float,
    help="The share of strangers that the gallery may name.  [default: 0.01]",
)
@reading
def predict(
    images: tuple[Path, ...], gallery: Path | None, far: float | None, **rest: Any
) -> None:
    """Name the class of each image.

    Prints the image, the class, its probability and the cosine similarity to its
    center, with tabs between. With a gallery, a stranger's class is "unknown".
    """
    from tqdm import tqdm

    chooser = _model(rest)
    if gallery:
        chooser, rest["far"] = _gallery(chooser, gallery, far, rest.pop("pattern"))
    elif far is not None:
        raise click.UsageError("--far needs --gallery")
    write, unreadable = tqdm.write if sys.stdout.isatty() else print, 0
    for index, ranked in enumerate(chooser.predictions(images, **given(rest))):
        if not index:
            log.info("image\tclass\tprobability\tcosine similarity")
        unreadable += not ranked
        for found in ranked:
            numbers = found.probability, found.similarity
            cells = ["-" if value is None else f"{value:.4f}" for value in numbers]
            write("\t".join([*map(summary.field, (found.image, found.name)), *cells]))
    if unreadable:
        raise click.ClickException(f"unreadable images, with no answer: {unreadable:,}")


def _gallery(
    model: Any, path: Path, far: float | None, pattern: str | None
) -> tuple[Any, float]:
    from centerloss.inference.gallery import FAR, Gallery, is_gallery

    if is_gallery(path):
        gallery = Gallery.open(path, model)
    else:
        gallery = Gallery(model)
        gallery.enrol(path, pattern=pattern)
        if far is None and model.calibration is None:
            log.warning("nobody is unknown until you run `centerloss calibrate`")
            far = 1
    far = FAR if far is None else far
    if far != 1:
        log.info("%s", _threshold_text(gallery, far))
    return gallery, far


def _threshold_text(gallery: Any, far: float) -> str:
    return (
        f"Unknown at a cosine similarity of {gallery.threshold(far):.4f} or less, "
        f"which {100 * far:g}% of strangers exceed in this gallery"
    )


@click.command()
@with_model
@click.argument("data", type=EXISTING)
@click.option(
    "--far", type=float, help="The share of wrong pairs to accept.  [default: 0.001]"
)
@class_names
@reading
@options.overwrite
def calibrate(data: Path, **rest: Any) -> None:
    """Find the thresholds that verify and galleries use, and keep them in RUN.

    DATA has classes that RUN was not trained on.
    """
    found = centerloss.calibrate(_model(rest), data, **given(rest))
    click.echo(
        f"Same above a cosine similarity of {found.threshold:.4f}: FAR {found.far:g} "
        f"and TAR {summary.show('', found.tar)} on {len(found.labels):,} images of "
        f"{len(set(found.labels)):,} new classes in {found.computed_on['data']}"
    )


@click.command()
@with_model
@click.argument("first", type=EXISTING)
@click.argument("second", type=EXISTING)
@click.option("--threshold", type=float, help="[default: the one from calibrate]")
def verify(first: Path, second: Path, threshold: float | None, **rest: Any) -> None:
    """Say whether two images show the same class."""
    verdict = _model(rest).verify(first, second, threshold)
    click.echo(
        f"{'same' if verdict else 'different'}\tcosine similarity "
        f"{verdict.similarity:.4f}\tthreshold {verdict.threshold:.4f}"
    )


@click.command()
@with_model
@click.argument("gallery", type=PATH)
@click.argument("images", type=EXISTING, nargs=-1)
@click.option("--name", help="The class of all of IMAGES.")
@click.option("--remove", metavar="NAME", multiple=True, help="Take a class out first.")
@reading
@click.option("--overwrite", is_flag=True, help="Start the gallery again.")
def enrol(
    gallery: Path,
    images: tuple[Path, ...],
    remove: tuple[str, ...],
    overwrite: bool,
    **rest: Any,
) -> None:
    """Add images to the folder GALLERY, for predict to search.

    An image's class is its class folder, or else the name of its file.
    """
    from centerloss.files import check_output
    from centerloss.inference.gallery import FAR, KIND, Gallery, is_gallery

    if not (images or remove):
        raise click.UsageError("give IMAGES or --remove")
    model = _model(rest)
    check_output(gallery, KIND, overwrite=True)
    grows = is_gallery(gallery) and not overwrite
    enrolled = Gallery.open(gallery, model) if grows else Gallery(model)
    if remove:
        enrolled.remove(*remove)
    added = enrolled.enrol(images, **given(rest)) if images else 0
    try:
        note = _threshold_text(
            enrolled, FAR
        )  # It is saved too, so predict starts fast.
    except centerloss.Error as error:
        note = f"Before predict can use it: {error}"
    enrolled.save(gallery, overwrite)
    last = summary.field(", ".join(enrolled.classes[-3:]))
    click.echo(
        f"Added {added:,} images; {gallery} has {enrolled.counts.sum():,} of "
        f"{len(enrolled.classes):,} classes{last and f', ending with {last}'}\n{note}"
    )


COMMANDS = [evaluate, suspects, embed, predict, calibrate, verify, enrol]
