"""Option types, and the options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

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


def world() -> Any:
    import caffe.mpi

    return caffe.mpi.world()


gpu = click.option(
    "--gpu", is_flag=True, help="Use a GPU; CUDA_VISIBLE_DEVICES chooses which."
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace what this command wrote there before."
)
weights = click.option(
    "--weights", type=EXISTING, help="A snapshot to use in place of the run's model."
)
precision = click.option(
    "--precision",
    type=click.Choice(["float32", "bf16"]),
    default="float32",
    show_default=True,
    help="bf16 is faster where the device has it, and rounds features slightly.",
)
