"""The commands that train."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss import summary
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, Command, Numbers, given, world
from centerloss.recipe import BACKBONES, INITS, Recipe


def setting(
    flag: str, kind: Any, text: str, name: str = ""
) -> Callable[[Command], Command]:
    """An option for a field of Recipe, whose help gives each backbone's default."""
    name = name or flag[2:].replace("-", "_")
    backbones: dict[str, list[str]] = {}
    for backbone in BACKBONES:
        value = getattr(Recipe.create(backbone=backbone), name)
        values = value if isinstance(value, tuple) else [value]
        shown = ",".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)
        backbones.setdefault(shown, []).append(backbone)
    defaults = "; ".join(
        f"{value} for {', '.join(names)}" if len(backbones) > 1 else value
        for value, names in backbones.items()
    )
    return click.option(flag, name, type=kind, help=f"{text}  [default: {defaults}]")


def recipe_options(command: Command) -> Command:
    """The fields of Recipe, without the two that `compare` sweeps."""
    options = [
        click.option(
            "--backbone",
            type=click.Choice(list(BACKBONES), case_sensitive=False),
            help=f"The net.  [default: {Recipe.backbone}]",
        ),
        setting("--width", int, "Channels of the first stage."),
        setting(
            "--feature-width", int, "Values in a feature; 0 averages the last map."
        ),
        setting(
            "--weights",
            str,
            "Start from a run, a .caffemodel, a .safetensors file, a Hugging Face "
            "model, or none.",
        ),
        setting("--alpha", float, "How fast the centers follow their classes."),
        setting("--init", click.Choice(INITS, False), "Where the centers start."),
        setting("--epochs", float, "Passes over the data, if --steps is not given."),
        click.option("--steps", type=click.IntRange(1), help="Solver steps."),
        setting("--batch-size", int, "Images in a batch."),
        setting("--iter-size", int, "Batches in a step."),
        setting("--rate", float, "Learning rate."),
        setting("--drop-at", Numbers(float), "Shares of the run where the rate falls."),
        setting("--momentum", float, "Of SGD."),
        setting("--weight-decay", float, "Of SGD."),
        click.option("--mirror", flag_value=True, default=None, help="Flip at random."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@click.option("--data", type=EXISTING, help="Anything that convert reads or wrote.")
@click.option("--test", type=EXISTING, help="Test data, if --data has no test part.")
@click.option("--out", type=PATH, default="comparison", show_default=True)
@click.option("--lambdas", type=Numbers(float), help="Such as 0,0.01,0.1.")
@click.option("--seeds", type=Numbers(int), help="Such as 0,1,2.  [default: 0]")
@recipe_options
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


@click.command()
@click.argument("data", type=EXISTING)
@click.argument("run", type=PATH)
@click.option("--test", type=EXISTING, help="A data set to draw an accuracy curve on.")
@setting("--lambda", float, "The weight of center loss.", "loss_weight")
@recipe_options
@setting("--seed", int, "Of the starting weights.")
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
    if world().rank == 0:
        click.echo(f"See {run / 'model.caffemodel'} and {run / 'curves.png'}")


COMMANDS = [compare, train]
