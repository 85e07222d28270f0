"""The commands that put a model to use."""

import sys
from collections.abc import Callable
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
_HEADINGS = {"name": "class", "similarity": "cosine similarity"}
_SCORES = click.Choice(["distance", "probability", "similarity"])


def model_options(command: Command) -> Command:
    return options.weights(options.gpu(options.precision(command)))


def with_model(command: Command) -> Command:
    """The argument and options that `_model` takes out again."""
    return click.argument("run", type=EXISTING)(model_options(command))


def _model(arguments: dict[str, Any]) -> Any:
    run = arguments.pop("run")
    settings = {key: arguments.pop(key) for key in ("weights", "gpu", "precision")}
    return centerloss.Model(run, **settings) if run else None


def threshold(text: str) -> Callable[[Command], Command]:
    return click.option("--threshold", type=float, help=text)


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
@threshold("Score pairs at this cosine.  [default: the one from calibrate]")
@reading
@options.overwrite
def evaluate(data: Path, **rest: Any) -> None:
    """Score a run on classes, on queries and a gallery, or on pairs.

    DATA is anything that convert reads or wrote. Classes are matched by name.
    """
    from centerloss.evaluation.evaluate import evaluate_to_folder

    result, out = evaluate_to_folder(_model(rest), data, **given(rest))
    click.echo(summary.evaluation_text(result) + (f"\nSee {out}" if out else ""))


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
    from centerloss.inference.feature_file import unreadable_rows

    rows = _model(rest).embed_to(images, out, **given(rest))
    index = out.with_suffix(".json")
    click.echo(f"Wrote {_counted(rows, 'row')} to {out}, named in {index}")
    if unreadable := len(unreadable_rows(out)):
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
@click.option(
    "--keep",
    type=float,
    help="The share of its own classes' images that the classifier names.  [default: "
    "the one from calibrate, or 1]",
)
@threshold("Your own, in place of --far or --keep.")
@click.option(
    "--score",
    type=_SCORES,
    help="What the classifier's --threshold applies to.  [default: the one from "
    "calibrate, or probability]",
)
@click.option(
    "--show",
    type=PATH,
    is_flag=False,
    flag_value="shown",
    metavar="[FOLDER]",
    help="Write the images as the net saw them.  [default: shown]",
)
@reading
def predict(
    images: tuple[Path, ...], gallery: Path | None, show: Path | None, **rest: Any
) -> None:
    """Name the class of each image, or say "unknown".

    Prints the image, the class, its probability and the cosine similarity to its
    center, with tabs between. The distance follows if "unknown" goes by that, and
    then, for a face, its box.
    """
    from tqdm import tqdm

    limits = given(
        {k: rest.pop(k) for k in ("top", "far", "keep", "threshold", "score")}
    )
    if limits.keys() & ({"keep", "score"} if gallery else {"far"}):
        raise click.UsageError(
            "--far needs --gallery, and --keep and --score are for the classifier"
        )
    chooser = model = _model(rest)
    if gallery:  # The options that find classes are then the gallery's.
        chooser = centerloss.Gallery.of(gallery, model, **given(rest))
        rest = {"root": rest["root"]}
    if show:
        model.show(images, show, **given(rest))
    columns = ["image", "name", "probability", "similarity"]
    held = None if gallery else model.rejection
    columns += ["distance"] * (limits.get("score", held and held.score) == "distance")
    columns += ["box"] * (model.run.format.fit == "face")
    write, unreadable = tqdm.write if sys.stdout.isatty() else print, 0
    for index, ranked in enumerate(
        chooser.predictions(images, **limits, **given(rest))
    ):
        if not index:
            log.info("\t".join(_HEADINGS.get(name, name) for name in columns))
        unreadable += not ranked
        for found in ranked:
            write("\t".join(_cell(getattr(found, name)) for name in columns))
    if unreadable:
        raise click.ClickException(f"images with no answer: {unreadable:,}")


def _counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural * int(count != 1)}"


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else summary.field(value)


@click.command()
@with_model
@click.argument("data", type=EXISTING)
@click.option(
    "--far", type=float, help="The share of wrong pairs to accept.  [default: 0.001]"
)
@click.option(
    "--keep",
    type=float,
    help='Let the classifier say "unknown", but name this share of DATA, such as 0.95.',
)
@click.option(
    "--score",
    type=_SCORES,
    help="What --keep goes by.  [default: distance; probability without center loss]",
)
@class_names
@reading
@options.overwrite
def calibrate(data: Path, **rest: Any) -> None:
    """Find a threshold, and keep it in RUN.

    For verify and galleries, DATA has classes that RUN was not trained on. With --keep,
    it has held-out images of the trained classes.
    """
    click.echo(centerloss.calibrate(_model(rest), data, **given(rest)))


@click.command()
@with_model
@click.argument("first", type=EXISTING)
@click.argument("second", type=EXISTING)
@threshold("[default: the one from calibrate]")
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
@threshold("Keep your own with the gallery.  [default: one from the calibration]")
@reading
@click.option("--overwrite", is_flag=True, help="Start the gallery again.")
def enrol(gallery: Path, images: tuple[Path, ...], **rest: Any) -> None:
    """Add images to the folder GALLERY, for predict to search.

    An image's class is its class folder, or else the name of its file.
    """
    enrolled, added = centerloss.enrol(
        _model(rest), gallery, images or None, **given(rest)
    )
    last = summary.field(", ".join(enrolled.classes[-3:]))
    click.echo(
        f"Added {_counted(added, 'image')}. {gallery} now has "
        f"{_counted(enrolled.counts.sum(), 'image')} of "
        f"{_counted(len(enrolled.classes), 'class')}{last and f', ending with {last}'}"
    )
    if enrolled.unreadable:
        raise click.ClickException(f"images not enrolled: {enrolled.unreadable:,}")


@click.command()
@click.argument("paths", metavar="[RUN] DATA", type=EXISTING, nargs=-1, required=True)
@click.argument("out", type=PATH)
@model_options
@class_names
@reading
@options.overwrite
def whiten(paths: tuple[Path, ...], out: Path, **rest: Any) -> None:
    """Add the linear layer that minimizes center loss on DATA, as the new run OUT.

    It prints the figures before and after on new classes, and writes no worse model.
    Plain vectors need no RUN.
    """
    from centerloss.files import read_json
    from centerloss.training.whitening import REPORT, report_text

    if len(paths) > 2:
        raise click.UsageError("give RUN, DATA and OUT, or for vectors DATA and OUT")
    rest["run"] = paths[0] if len(paths) == 2 else None
    centerloss.whiten(_model(rest), paths[-1], out, **given(rest))
    click.echo(f"{report_text(read_json(out / REPORT))}\nSee {out}")


COMMANDS = [whiten, evaluate, suspects, embed, predict, calibrate, verify, enrol]
