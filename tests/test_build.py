"""The build stops, with the remedy, when Caffe's source is not right."""

import shutil
from pathlib import Path

import pytest
from rig import BIN, run

import caffe

PROJECT = Path(__file__).parent.parent


def configure(folder, source=""):
    result = run(BIN / "cmake", "-S", PROJECT, "-B", folder, f"-DCAFFE_SOURCE={source}")
    assert result.returncode != 0
    message = " ".join(result.stderr.split())
    assert "Set CAFFE_SOURCE to a tarball" in message
    return message


@pytest.fixture(autouse=True)
def no_source_of_the_users(monkeypatch):
    monkeypatch.delenv("CAFFE_SOURCE", raising=False)


def test_missing_source(tmp_path):
    assert "does not exist" in configure(tmp_path, tmp_path / "nowhere")


def test_wrong_hash(tmp_path):
    (tmp_path / "caffe.tar.gz").write_text("something else")
    assert "has SHA-256" in configure(tmp_path)


def test_patch_that_does_not_apply(tmp_path, build):
    shutil.copytree(build / "caffe-source", tmp_path / "patched")
    message = configure(tmp_path / "build", tmp_path / "patched")
    assert "001-current-libraries.patch does not apply" in message


def test_caffes_notice_ships_with_the_binaries():
    assert "Regents" in (Path(caffe.__path__[0]) / "LICENSE").read_text()
