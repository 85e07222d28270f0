"""The commands that take a model out."""

from pathlib import Path

import click

import centerloss
from centerloss.cli import options
from centerloss.cli.options import EXISTING, PATH


@click.command()
@click.argument("run", type=EXISTING)
@click.argument("out", type=PATH)
@options.weights
@options.overwrite
def export(run: Path, out: Path, weights: Path | None, overwrite: bool) -> None:
    """Write a model that any Caffe, or OpenCV, can run."""
    centerloss.Model(run, weights=weights).export(out, overwrite)
    click.echo(f"See {out / 'deploy.prototxt'} and {out / 'model.json'}")


COMMANDS = [export]
