"""The README's and the tutorial's examples run as they are written, and links lead
somewhere."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image
from rig import BIN, run

from caffe.proto import caffe_pb2

PROJECT = Path(__file__).parents[1]
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/*.md", "examples/*/*.md")
    for page in PROJECT.glob(pattern)
)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def anchors(page):
    headings = re.findall("^#+ (.*)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def leads_somewhere(folder, link):
    name, _, anchor = link.partition("#")
    target = folder / name
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text()))
    own = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in own if not leads_somewhere(page.parent, link)] == []


def test_pages_that_the_code_names():
    folders = (
        "benchmarks cmake examples include packages patches proto python src tests"
    )
    files = [f for name in folders.split() for f in (PROJECT / name).rglob("*")]
    wrong = [
        (file.name, link)
        for file in filter(Path.is_file, [*files, *PROJECT.glob("*")])
        if "__pycache__" not in file.parts
        for link in re.findall(rb"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
        if not leads_somewhere(PROJECT, link.decode())
    ]
    assert wrong == []


def test_every_page_and_picture_is_linked():
    readme, pages = PROJECT / "README.md", "".join(map(Path.read_text, PAGES))
    for page in PROJECT.glob("docs/*.md"):
        assert f"(docs/{page.name}" in readme.read_text()
    for picture in PROJECT.glob("docs/images/*"):
        assert f"images/{picture.name})" in pages


def follow(page, folder, first=""):
    """Runs the page's examples in order, and returns what each one printed."""
    shutil.copytree(PROJECT / "examples/mnist", folder / "examples/mnist")
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for language, code in [("sh", first), *FENCED.findall(page.read_text())]:
        if language == "protobuf":
            text_format.Parse(code, caffe_pb2.NetParameter())
        elif code.startswith("make "):
            # These build what is being tested, so they are only rehearsed.
            for line in code.splitlines():
                result = run("sh", "-c", f"MAKEFLAGS=n {line}", cwd=PROJECT)
                assert result.returncode == 0, result.stderr
        elif code and language in ("sh", "python"):
            runner = ("sh", "-ec") if language == "sh" else (sys.executable, "-c")
            result = run(*runner, code, cwd=folder, env=env, timeout=900)
            assert result.returncode == 0, code + result.stderr[-3000:]
            printed.append(result.stdout + result.stderr)
    return printed


def test_the_readme(tmp_path):
    rng = np.random.default_rng(0)
    for name, colour in ("red", (200, 0, 0)), ("blue", (0, 0, 200)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(10):
            pixels = rng.integers(50, size=(16, 16, 3)) + colour
            Image.fromarray(pixels.astype("u1")).save(
                tmp_path / f"photos/{name}/{i}.jpg"
            )
    Image.new("RGB", (16, 16), (30, 20, 220)).save(tmp_path / "new.jpg")
    prepare = "python examples/mnist/prepare.py"
    assert prepare in (PROJECT / "README.md").read_text()
    _, centers, toolkit = follow(PROJECT / "README.md", tmp_path, prepare)
    assert len(re.findall(r"\[ ?-?\d\S* +-?\d\S* *\]", centers)) == 10
    assert "new.jpg\tblue" in toolkit
    assert (tmp_path / "shipped/model.onnx").exists()


def test_the_tutorial(tmp_path):
    trained, checked, _ = follow(PROJECT / "docs/layer.md", tmp_path)
    assert float(re.findall(r"accuracy = (\S+)", trained)[-1]) > 0.9
    assert re.search(r"^center_loss +feature\S* +\d\.\de-0[3-9]$", checked, re.M)
    assert (tmp_path / "examples/mnist/features.png").stat().st_size > 10_000
