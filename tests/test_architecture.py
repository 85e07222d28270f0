"""Imports and includes point one way, as docs/architecture.md lists them, and its
examples work."""

import ast
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from rig import run

PROJECT = Path(__file__).parents[1]
PAGE = (PROJECT / "docs/architecture.md").read_text()


def ranks(header):
    """The place of each name in the first column of the table with this header."""
    rows = PAGE.split(f"| {header} |")[1].split("\n\n")[0].splitlines()[2:]
    return {
        name.removesuffix(".py").strip("/"): rank
        for rank, row in enumerate(rows)
        for name in re.findall("`(.+?)`", row.split("|")[1])
    }


def imports(path):
    """The modules of the package that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_toolkits_imports_point_down():
    package, rank = PROJECT / "python/centerloss", ranks("`python/centerloss/`")
    wrong = []
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for name in imports(path) if not own.startswith("__") else ():
            top, other, *_ = [*name.split("."), ""]
            # Any other name is a public one, which the package loads on first use.
            inner = (package / other).is_dir() or (package / f"{other}.py").exists()
            if (
                top == "centerloss"
                and other
                and inner
                and other != own
                and rank[other] <= rank[own]
            ):
                wrong.append(f"{path.relative_to(package)} imports {name}")
    assert not wrong


def test_includes_point_down():
    rank, wrong = ranks("`src/`"), []

    def folder(name):
        return max(
            (key for key in rank if name.startswith(key + "/")), key=len, default=None
        )

    for top in PROJECT / "src", PROJECT / "include":
        for path in filter(Path.is_file, top.rglob("*")):
            own = folder(str(path.relative_to(top)))
            for name in re.findall(r'#include "(.+)"', path.read_text()):
                ours = (PROJECT / "include" / name).exists()
                if own == "kernels" and name.startswith("caffe/"):
                    wrong.append(f"{path} includes {name}")
                other = folder(name) if ours else None
                if own and other and other != own and rank[other] <= rank[own]:
                    wrong.append(f"{path} includes {name}")
    assert not wrong


@pytest.mark.parametrize("header", ["`python/centerloss/`", "`src/`"])
def test_the_page_lists_what_exists(header):
    top = PROJECT / header.strip("`")
    for name in ranks(header):
        assert (top / name).exists() or (top / f"{name}.py").exists()


def example(heading):
    return re.search(r"```\w+\n(.*?)```", PAGE.split(f"### {heading}\n")[1], re.S)[1]


# In a process of its own, since the options are listed when they are first imported.
ADD_AND_TRAIN = """
import centerloss
from centerloss import backbones, objectives
from centerloss.data import readers

objectives.ALL = [*objectives.ALL, Hinge]
backbones.ALL["tiny"] = Tiny()
readers.READERS = (*readers.READERS, reader)
centerloss.convert("a.digits", "data")
loss = "hinge:weight=0.5+center"
centerloss.train("data", "run", backbone="tiny", loss=loss, steps=60, batch_size=8)
greys = [np.full((8, 8), grey, "u1") for grey in (40, 220, 20)]
np.save("features.npy", centerloss.Model("run").embed(greys))
"""


def test_the_examples_of_a_loss_a_backbone_and_a_reader(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        " ".join([name, *map(str, rng.integers(low, low + 60, 64))])
        for name, low in [("dark", 0), ("light", 190)] * 20
    ]
    (tmp_path / "a.digits").write_text("\n".join(lines))
    examples = "".join(map(example, ["A loss", "A backbone", "A reader"]))
    result = run(sys.executable, "-c", examples + ADD_AND_TRAIN, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "HingeLoss" in (tmp_path / "run/train.prototxt").read_text()
    dark, light, darker = np.load(tmp_path / "features.npy")
    assert np.linalg.norm(dark - darker) < np.linalg.norm(dark - light)


def test_the_example_of_an_activation(tmp_path):
    table = (PROJECT / "include/kernels/activations.hpp").read_text()
    table, found = re.subn(
        r"(using Activations =[^>]*)>",
        example("A planned layer") + r"\1, Softsign>",
        table,
    )
    assert found == 1
    (tmp_path / "main.cpp").write_text(
        table
        + """
        #include <cstdio>
        int main() {
          kernels::WithActivation(kernels::kActivations - 1, [](auto f) {
            std::printf("%s %g %g", f.kName, f.Value(-3.f, {}), f.Slope(-3.f, {}));
          });
        }"""
    )
    compiler = os.environ.get("CXX", "c++"), "-std=c++17", "-I", PROJECT / "include"
    run(*compiler, "main.cpp", cwd=tmp_path, check=True)
    assert run(tmp_path / "a.out").stdout == "Softsign -0.75 0.0625"
