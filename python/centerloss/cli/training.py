"""The commands that train."""

import re
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, Command, Numbers, given, world
from centerloss.evaluation import summary
from centerloss.recipe import BACKBONES, Recipe


def _option(setting: Field[Any]) -> Callable[[Command], Command]:
    """The option for a field of Recipe. Its help gives each backbone's default."""
    name, (usual, rule, text) = setting.name, setting.metadata.values()
    flag = "--lambda" if name == "loss_weight" else f"--{name.replace('_', '-')}"
    if rule.kind is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=text)
    kind, metavar = rule.kind, None
    if isinstance(usual, tuple):
        kind, metavar = Numbers(float) if kind is float else str, "LIST"
    elif rule.choices:
        metavar = f"[{'|'.join(rule.choices)}]"
    others: dict[str, list[str]] = {}
    for backbone, own in BACKBONES.items():
        if name in own:
            others.setdefault(_shown(own[name]), []).append(backbone)
    defaults = [f"{value} for {', '.join(names)}" for value, names in others.items()]
    text += f"  [default: {'; '.join([_shown(usual), *defaults])}]"
    return click.option(flag, name, type=kind, metavar=metavar, help=text)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_shown, value)) or "none"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def recipe_options(*left_out: str) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for setting in reversed(fields(Recipe)):
            if setting.name not in left_out:
                command = _option(setting)(command)
        text = "A TOML file of the settings below, which overrule it."
        return click.option("--recipe", type=EXISTING, help=text)(command)

    return add


@click.command()
@click.option("--data", type=EXISTING, help="Anything that convert reads or wrote.")
@click.option("--test", type=EXISTING, help="Score this, and not a part of --data.")
@click.option("--out", type=PATH, default="comparison", show_default=True)
@click.option(
    "--losses", metavar="LIST", help="Such as softmax,softmax+center,triplet."
)
@click.option("--lambdas", type=Numbers(float), help="Such as 0,0.01,0.1.")
@click.option("--seeds", type=Numbers(int), help="Such as 0,1,2.  [default: 0]")
@recipe_options("loss_weight", "seed")
@options.gpu
@options.overwrite
def compare(out: Path, losses: str | None, **rest: Any) -> None:
    """Train with and without center loss, or with other losses, and show them all.

    With no options it uses 5,000 built-in MNIST digits, and a narrow LeNet++ with a 2-D
    feature. Running it again reuses the finished runs.
    """
    names = None if losses is None else re.split("[,;]", losses.strip(",; "))
    result = centerloss.compare(out, losses=names, **given(rest))
    scored = result["scored"]
    warning = ", NOT HELD OUT" * (scored["held_out"] is False)
    click.echo(f"Scored on the {scored['part']} part, {scored['data']}{warning}")
    click.echo(_table(result["summary"]))
    for reason, count in scored["left_out"].items():
        click.echo(f"Left out {reason}: {count:,}")
    click.echo(f"See the pictures in {out}, and {out / 'metrics.json'}")


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["loss", *entries[0]["figures"], ""]]
    for entry in entries:
        figures, lost = entry["figures"].items(), entry["diverged"]
        cells = [summary.show(k, v["mean"], v["std"]) for k, v in figures]
        note = f"{lost} of {entry['seeds']} diverged" if lost else ""
        rows.append([entry["title"], *cells, note])
    return summary.table(rows)


@click.command()
@click.argument("data", type=EXISTING)
@click.argument("run", type=PATH)
@click.option("--val", type=EXISTING, help="A data set to choose the best model by.")
@click.option(
    "--test", type=EXISTING, help="A data set to draw a curve on, and no more."
)
@recipe_options()
@click.option("--resume", is_flag=True, help="Go on from RUN's last snapshot, if any.")
@click.option(
    "--snapshot-seconds",
    type=click.FloatRange(0),
    help="Between snapshots.  [default: 60]",
)
@click.option("--tensorboard", is_flag=True, help="Write events to RUN/tensorboard.")
@options.gpu
@options.overwrite
def train(data: Path, run: Path, **rest: Any) -> None:
    """Train a net on the converted DATA, into the folder RUN."""
    trained = centerloss.train(data, run, **given(rest)).run
    if world().rank == 0:
        click.echo(f"See {run / trained.model.name} and {run / 'curves.png'}")
        if best := trained.best:
            shown = summary.show(best["metric"], best["value"])
            click.echo(
                f"{run / trained.best_model.name} is from step {best['step']:,}, with "
                f"{best['metric']} {shown} on a sample of val"
            )


COMMANDS = [compare, train]
