"""Option types, and the options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from centerloss.recipe import BACKBONES, INITS, Recipe

Command = TypeVar("Command", bound=Callable[..., Any])

EXISTING = click.Path(exists=True, path_type=Path)
PATH = click.Path(path_type=Path)


class Numbers(click.ParamType):  # type: ignore[type-arg]
    """Numbers with commas between them."""

    name = "list"

    def __init__(self, kind: Callable[[str], float]) -> None:
        self.kind = kind

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[float, ...]:
        cells = re.split(r"[,;\s]+", value.strip(",; "))
        try:
            # "0,01" is a decimal comma, which must not pass as 0 and 1.
            if any(re.fullmatch(r"0\d+", cell) for cell in cells):
                raise ValueError
            return tuple(map(self.kind, cells))
        except ValueError:
            example = "0,1,2" if self.kind is int else "0.01,0.1"
            self.fail(
                f"{value!r} is not a list of numbers such as {example}", param, ctx
            )


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:\s*[xX]\s*(\d+))?", text.strip())
    if match is None:
        raise ValueError(
            f"{text!r} is neither a side such as 64 nor a size such as 96x112"
        )
    return int(match[1]), int(match[2] or match[1])


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set, so that the API's defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}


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


gpu = click.option(
    "--gpu", is_flag=True, help="Use a GPU; CUDA_VISIBLE_DEVICES chooses which."
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace what this command wrote there before."
)
weights = click.option(
    "--weights", type=EXISTING, help="A snapshot to use in place of the run's model."
)
