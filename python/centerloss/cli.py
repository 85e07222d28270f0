"""The `centerloss` command: each subcommand is one call of the Python API."""

import io
import logging
import signal
import sys
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss import options, summary
from centerloss.options import EXISTING, PATH, Numbers, given


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            raise
        except (OSError, ValueError, MemoryError) as error:
            import caffe

            if isinstance(
                error, OSError | MemoryError | caffe.Error | centerloss.Error
            ):
                raise click.ClickException(str(error) or "out of memory") from error
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="caffe-center-loss")
@click.pass_context
def commands(ctx: click.Context) -> None:
    """Train, evaluate and use image embeddings with center loss in Caffe."""
    if ctx.invoked_subcommand != "train" and _world().size > 1:
        raise click.UsageError("only `centerloss train` runs under mpirun")


def _world() -> Any:
    import caffe.mpi

    return caffe.mpi.world()


@commands.command()
@click.option("--data", type=EXISTING, help="Anything that convert reads or wrote.")
@click.option("--test", type=EXISTING, help="Test data, if --data has no test part.")
@click.option("--out", type=PATH, default="comparison", show_default=True)
@click.option("--lambdas", type=Numbers(float), help="Such as 0,0.01,0.1.")
@click.option("--seeds", type=Numbers(int), help="Such as 0,1,2.  [default: 0]")
@options.recipe_options
@options.gpu
@options.overwrite
def compare(out: Path, **rest: Any) -> None:
    """Train with and without center loss, and show both.

    With no options it uses 5,000 built-in MNIST digits. On such digits the default net
    is a narrow LeNet++ with a 2-D feature. Running it again reuses the finished runs.
    """
    result = centerloss.compare(out, **given(rest))
    click.echo(summary.comparison_text(result["summary"]))
    click.echo(f"See {out / 'features.png'} and {out / 'metrics.json'}")


@commands.command()
@click.argument("source", type=EXISTING, nargs=-1, required=True)
@click.argument("out", type=PATH)
@click.option("--size", type=options.parse_size, metavar="N|WxH", help="In pixels.")
@click.option("--colour/--grey", "--color/--gray", "colour", default=None)
@click.option(
    "--fit",
    type=click.Choice(["stretch", "crop", "glyph"]),
    help="Stretch to the size, crop the middle, or isolate one written character.",
)
@click.option(
    "--like", type=EXISTING, help="Take a data set's or run's size and classes."
)
@click.option("--level1", is_flag=True, help="Keep GB2312 level 1's 3,755 characters.")
@click.option("--hold-out", type=float, metavar="SHARE", help="Split off OUT/test.")
@click.option("--hold-out-by", type=click.Choice(["images", "classes"]))
@click.option("--root", type=EXISTING, help="The folder that a list's paths start in.")
@click.option("--seed", type=click.IntRange(0), help="Of the shuffle and the split.")
@click.option("--skip-unreadable", is_flag=True, help="Name bad images and go on.")
@click.option("--workers", type=click.IntRange(1), help="[default: one a core]")
@options.overwrite
def convert(source: tuple[Path, ...], out: Path, **rest: Any) -> None:
    """Turn images into a shuffled LMDB data set.

    SOURCE is a folder of class folders, IDX files, a list of 'image label' lines, GNT
    files or their zips, or an LMDB. Size and colours follow the images unless given.
    """
    centerloss.convert(source, out, **given(rest))


@commands.command()
@click.argument("data", type=EXISTING)
@click.argument("run", type=PATH)
@click.option("--test", type=EXISTING, help="A data set to draw an accuracy curve on.")
@options.setting("--lambda", float, "The weight of center loss.", "loss_weight")
@options.recipe_options
@options.setting("--seed", int, "Of the starting weights.")
@click.option("--resume", is_flag=True, help="Go on from RUN's last snapshot, if any.")
@click.option(
    "--snapshot-seconds",
    type=click.FloatRange(0),
    help="Between snapshots.  [default: 60]",
)
@options.gpu
@options.overwrite
def train(data: Path, run: Path, **rest: Any) -> None:
    """Train a net on the converted DATA, into the folder RUN."""
    centerloss.train(data, run, **given(rest))
    if _world().rank == 0:
        click.echo(f"See {run / 'model.caffemodel'} and {run / 'curves.png'}")


@commands.command()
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


@commands.command()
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


@commands.command()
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


@commands.command()
@click.argument("run", type=EXISTING)
@click.argument("out", type=PATH)
@options.weights
@options.overwrite
def export(run: Path, out: Path, weights: Path | None, overwrite: bool) -> None:
    """Write a model that any Caffe, or OpenCV, can run."""
    centerloss.Model(run, weights=weights).export(out, overwrite)
    click.echo(f"See {out / 'deploy.prototxt'} and {out / 'model.json'}")


@commands.command("download-mnist")
@click.argument("out", type=PATH)
@click.option("--mirror", metavar="URL", help="Another folder with the four .gz files.")
def download_mnist(out: Path, mirror: str | None) -> None:
    """Fetch all 70,000 MNIST digits, and check them."""
    click.echo(f"MNIST is in {centerloss.download_mnist(out, mirror)}")


def main() -> None:
    log = logging.getLogger("centerloss")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # A scheduler's SIGTERM then cleans up and snapshots as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names need not be UTF-8.
        sys.stdout.reconfigure(errors="surrogateescape")
    commands(prog_name="centerloss")
