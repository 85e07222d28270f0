"""The commands that train."""

import re
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

import centerloss
from centerloss import backbones
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH, Command, Numbers, given, world
from centerloss.evaluation import summary
from centerloss.recipe import Recipe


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
    for each in backbones.ALL.values():
        if name in each.defaults:
            others.setdefault(_shown(each.defaults[name]), []).append(each.name)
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


def class_options(command: Command) -> Command:
    where = "in --weights, --val or --test"
    for flag, text in (
        ("--new-classes", f"Equal class names {where} are other classes."),
        ("--same-classes", f"Equal class numbers {where} are the same classes."),
    ):
        command = click.option(flag, is_flag=True, help=text)(command)
    return command


@click.command()
@click.option("--data", type=EXISTING, help="Anything that convert reads or wrote.")
@click.option("--test", type=EXISTING, help="Score this, and not a part of --data.")
@click.option("--out", type=PATH, default="comparison", show_default=True)
@click.option(
    "--losses", metavar="LIST", help="Such as softmax,softmax+center,triplet."
)
@click.option("--lambdas", type=Numbers(float), help="Such as 0,0.01,0.1.")
@click.option("--seeds", type=Numbers(int), help="Such as 0,1,2.  [default: 0]")
@class_options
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
    warning = summary.HELD_OUT[scored["held_out"]]
    click.echo(f"Scored on the {scored['part']} part, {scored['data']}{warning}")
    click.echo(_table(result["summary"], result["winner"]))
    if result["winner"]:
        click.echo(_verdict(result["winner"]))
    elif scored["part"] != "val" and len(result["summary"]) > 1:
        click.echo("A test set names no winner; to choose one, use --hold-out.")
    for reason, count in scored["left_out"].items():
        click.echo(f"Left out {reason}: {count:,}")
    click.echo(f"See the pictures in {out}, and {out / 'metrics.json'}")


def _table(entries: list[dict[str, Any]], winner: dict[str, Any] | None) -> str:
    rows = [["loss", *entries[0]["figures"], ""]]
    for entry in entries:
        figures, lost = entry["figures"].items(), entry["diverged"]
        cells = [summary.show(k, v["mean"], v["std"]) for k, v in figures]
        note = f"{lost} of {entry['seeds']} diverged" if lost else ""
        if winner and winner["gap"] and winner["title"] == entry["title"]:
            note = "best"
        rows.append([entry["title"], *cells, note])
    return summary.table(rows)


def _verdict(winner: dict[str, Any]) -> str:
    if not winner["gap"]:
        return f"The best two are equal in {winner['figure']}."
    text = f"The best leads in {winner['figure']} by {100 * winner['gap']:.2f} points"
    if winner["spread"] is None:
        return f"{text}. One seed cannot tell that from chance; try --seeds 0,1,2."
    where = "within" if winner["within_spread"] else "more than"
    return f"{text}, {where} the seeds' spread of {100 * winner['spread']:.2f}."


@click.command()
@click.argument("data", type=EXISTING)
@click.argument("run", type=PATH)
@click.option("--val", type=EXISTING, help="Data to choose the best model by.")
@click.option("--test", type=EXISTING, help="Data to draw a curve on, and no more.")
@class_options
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
    """Train a net on DATA, into the folder RUN.

    DATA is anything that convert reads or wrote. To choose the size of the images, or
    to use them for several runs, convert them first.
    """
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
