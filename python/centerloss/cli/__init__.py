"""The `centerloss` command: each subcommand is one call of the Python API."""

import io
import logging
import os
import signal
import sys
from typing import Any

import click

import centerloss
from centerloss.cli import data, shipping, training, using
from centerloss.cli.options import world


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            import caffe

            if isinstance(
                error, OSError | MemoryError | caffe.Error | centerloss.Error
            ):
                raise click.ClickException(str(error) or "out of memory") from error
            if sys.flags.dev_mode:
                raise
            click.echo(
                f"Error: centerloss did not expect this: {error!r}. Please report it, "
                "with what the same command prints under PYTHONDEVMODE=1.",
                err=True,
            )
            ctx.exit(os.EX_SOFTWARE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="caffe-center-loss")
@click.pass_context
def commands(ctx: click.Context) -> None:
    """Train, evaluate and use image embeddings with center loss in Caffe."""
    if ctx.invoked_subcommand != "train" and world().size > 1:
        raise click.UsageError("only `centerloss train` runs under mpirun")


for group in (training, data, using, shipping):
    for command in group.COMMANDS:
        commands.add_command(command)


def main() -> None:
    log = logging.getLogger("centerloss")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # A scheduler's SIGTERM then cleans up and snapshots as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names need not be UTF-8.
        sys.stdout.reconfigure(errors="surrogateescape")
    commands(prog_name="centerloss")
