import shutil

import pytest
from samples import TINY, write_folders

import centerloss


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders: `train` and `test` of the same 7 classes, and 6 `new` ones."""
    root = tmp_path_factory.mktemp("photos")
    write_folders(root / "known/train", range(7), range(20))
    write_folders(root / "known/test", range(7), range(20, 28))
    write_folders(root / "new", range(10, 16), range(1, 9))
    return root


@pytest.fixture(scope="session")
def data(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "data"
    centerloss.convert(photos / "known", out)
    return out


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run that tests must not change."""
    out = tmp_path_factory.mktemp("trained") / "run"
    centerloss.train(data, out, **TINY)
    return out


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")
