"""The installed commands for Caffe's tools, which are in bin/ beside this file."""

import os
import runpy
import sys
from pathlib import Path

from google.protobuf.text_format import ParseError

from caffe import _waits

_BIN = Path(__file__).with_name("bin")


def run_binary() -> None:
    """Run the native tool that has the name of this command."""
    os.execve(_BIN / Path(sys.argv[0]).name, sys.argv, os.environ | _waits.SETTINGS)


def run_script() -> None:
    """Run the Python tool that has the name of this command."""
    sys.path.insert(0, str(_BIN))
    try:
        runpy.run_module(Path(sys.argv[0]).name, run_name="__main__")
    # pydot asserts that Graphviz succeeded.
    except (AssertionError, OSError, ParseError, ValueError) as error:
        sys.exit(f"Error: {error}")
