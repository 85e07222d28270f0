"""The build gets the right source and GPU setting, or stops with the remedy."""

import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from rig import BIN, run

import caffe

PROJECT = Path(__file__).parents[2]
SET_SOURCE = "Set CAFFE_SOURCE to a tarball"
USE_CONDA = "conda env create -f environment.yml"


def configure(folder, **settings):
    settings = {"CAFFE_GPU": "OFF", "CAFFE_PYTHON": "OFF", **settings}
    options = [f"-D{name}={value}" for name, value in settings.items()]
    return run(BIN / "cmake", "-S", PROJECT, "-B", folder, *options)


def refusal(result, remedy):
    assert result.returncode != 0
    message = " ".join((result.stdout + result.stderr).split())
    assert remedy in message
    return message


@pytest.fixture(autouse=True)
def no_settings_of_the_users(monkeypatch):
    for name in ("CAFFE_SOURCE", "CAFFE_GPU", "CUDAARCHS", "CUDAHOSTCXX", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return write


@pytest.fixture
def original(build):
    cache = (build / "CMakeCache.txt").read_text()
    return Path(re.search("CAFFE_ORIGINAL:INTERNAL=(.*)", cache)[1])


def test_missing_source(tmp_path):
    result = configure(tmp_path, CAFFE_SOURCE=tmp_path / "nowhere")
    assert "does not exist" in refusal(result, SET_SOURCE)


def test_wrong_hash(tmp_path):
    (tmp_path / "caffe.tar.gz").write_text("something else")
    assert "has SHA-256" in refusal(configure(tmp_path), SET_SOURCE)


def test_patch_that_does_not_apply(tmp_path, build):
    result = configure(tmp_path, CAFFE_SOURCE=build / "caffe-source")
    assert "01-current-toolchain.patch does not apply" in refusal(result, SET_SOURCE)


def test_upstream_serves_when_apt_does_not(tmp_path, build, original, program):
    program("apt-get", "exit 100")
    upstream, folder = tmp_path / "upstream", tmp_path / "build"
    if original.is_dir():
        shutil.copytree(original, upstream, ignore=shutil.ignore_patterns(".git"))
    else:
        upstream.mkdir()
        run("tar", "xf", original, "-C", upstream, check=True)

    def commit():
        git = ["git", "-C", upstream, "-c", "user.name=a", "-c", "user.email=a@b"]
        for words in ("init", "add --force .", "commit --no-gpg-sign -m Caffe"):
            run(*git, *words.split(), check=True)
        return run(*git, "rev-parse", "HEAD").stdout.strip()

    pinned = commit()
    next(upstream.rglob("net.cpp")).write_text("The branch has moved on.")
    commit()

    # The files are right, but this is not the commit that the project pins.
    result = configure(folder, CAFFE_REPOSITORY=upstream)
    assert "nor git commit 99bd997" in refusal(result, SET_SOURCE)
    assert configure(folder, CAFFE_COMMIT=pinned).returncode == 0
    net = "caffe-source/src/caffe/net.cpp"
    assert (folder / net).read_text() == (build / net).read_text()


@pytest.mark.parametrize(
    ("library", "version", "needed"),
    [("glog", "0.4.0", "glog 0.6"), ("Protobuf", "3.12.4", "protobuf 3.21")],
)
def test_ubuntu_22_04s_libraries_are_too_old(tmp_path, library, version, needed):
    (tmp_path / f"{library}Config.cmake").write_text(
        "add_executable(protobuf::protoc IMPORTED)"
    )
    (tmp_path / f"{library}ConfigVersion.cmake").write_text(
        f"set(PACKAGE_VERSION {version})"
    )
    result = configure(tmp_path / "build", **{f"{library}_DIR": tmp_path})
    assert f"needs {needed} or later" in refusal(result, USE_CONDA)


def test_old_python_is_refused_before_sudo(tmp_path, program):
    shutil.copy(PROJECT / "Makefile", tmp_path)
    shutil.copytree(PROJECT / "packages", tmp_path / "packages")
    old = program("old", '[ "$1" = -V ] && echo Python 3.10.12')
    result = run("make", "-C", tmp_path, "-o", "packages-build", ".venv/tools",
                 f"PYTHON={old}", "CAFFE_GPU=OFF", "TOOLS=.venv/tools")  # fmt: skip
    assert "is Python 3.10.12" in refusal(result, USE_CONDA)
    assert not (tmp_path / ".venv").exists()


@pytest.fixture
def machine(program, monkeypatch):
    """Stands in for a CUDA release and the cards that nvidia-smi reports."""

    def set_up(release, *cards, compiles=True):
        archs = {"12.0": "50 60 61 70 75 80 86 90", "13.0": "75 80 100 90 120"}
        script = f"""case $1 in
          --version) echo "Cuda compilation tools, release {release}, V{release}.1";;
          --list-gpu-arch) printf 'compute_%s\\n' {archs.get(release)};;
          *) exit {int(not compiles)};;
        esac"""
        monkeypatch.setenv("CUDACXX", str(program("nvcc", script)))
        program("nvidia-smi", "\n".join(f"echo '{card}'" for card in cards))

    return set_up


def choose(mode):
    return run("sh", PROJECT / "cmake/choose_gpu.sh", mode)


@pytest.mark.parametrize(
    ("release", "cards", "chosen"),
    [
        ("12.0", ["7.0, 535.216.01"], "12 70"),
        ("12.0", ["12.0, 580.65.06"], "12 90"),
        ("13.0", ["9.0, 580.65.06", "7.5, 580.65.06", "9.0, 580.65.06"], "13 75;90"),
        ("13.0", [], ""),
        ("13.0", ["No devices were found"], ""),
    ],
)
def test_auto_builds_for_the_cards(machine, release, cards, chosen):
    machine(release, *cards)
    result = choose("AUTO")
    assert (" ".join(result.stdout.split()[:2]), result.stderr) == (chosen, "")


@pytest.mark.parametrize(
    ("release", "card", "compiles", "why"),
    [
        ("11.8", "8.6, 535.216.01", True, "from CUDA 11.8. Install CUDA 12 or 13"),
        ("13.0", "7.0, 580.65.06", True, "(sm_70). Install CUDA 12"),
        ("13.0", "8.6, 535.216.01", True, "needs driver 580"),
        ("12.0", "8.6, 535.216.01", False, "Set CUDAHOSTCXX"),
    ],
)
def test_auto_avoids_a_gpu_build_that_cannot_work(
    machine, release, card, compiles, why
):
    machine(release, card, compiles=compiles)
    result = choose("AUTO")
    assert (result.returncode, result.stdout) == (0, "")
    assert why in result.stderr
    assert why in refusal(choose("ON"), "CAFFE_GPU=OFF")


def test_make_and_cmake_build_for_the_cpu_with_cuda_11(tmp_path, original, machine):
    machine("11.8", "8.6, 535.216.01")
    planned = run("make", "-C", PROJECT, "--dry-run", "--always-make", "demo")
    configured = configure(tmp_path, CAFFE_GPU="AUTO", CAFFE_SOURCE=original)
    for result, sign in ((planned, "GPU: OFF"), (configured, "GPU build: OFF")):
        assert result.returncode == 0
        assert sign in result.stdout
        assert "There is a card" in result.stderr


def test_caffes_notice_ships_with_the_binaries():
    assert "Regents" in (Path(caffe.__path__[0]) / "LICENSE").read_text()


def test_the_patches_go_to_git_and_back(tmp_path, original):
    patches = shutil.copytree(PROJECT / "patches", tmp_path / "patches")
    series = "sh", PROJECT / "cmake/patch_series.sh"
    run(*series, "edit", patches, tmp_path / "caffe", original, check=True)
    assert (
        "unsaved work"
        in run(*series, "edit", patches, tmp_path / "caffe", original).stderr
    )
    run(*series, "save", patches, tmp_path / "caffe", check=True)
    for patch in (PROJECT / "patches").iterdir():
        assert (patches / patch.name).read_bytes() == patch.read_bytes(), patch.name

    # No patch removes a line that an earlier one added, if their sum removes as many.
    def removed(*command):
        counts = run("git", "-C", tmp_path / "caffe", *command, "--numstat").stdout
        return sum(int(line.split()[1]) for line in counts.splitlines() if line)

    each = removed("log", "--format=", "--minimal", "upstream..")
    assert each == removed("diff", "--minimal", "upstream", "HEAD")


def test_the_lock_has_an_exact_version_of_every_dependency():
    lines = (PROJECT / "packages/lock.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["timm"]  # No target of make installs it.
    needed = [
        *project["dependencies"],
        *(name for names in extras.values() for name in names),
    ]
    needed += (PROJECT / "packages/tools.txt").read_text().split()

    def names(requirements):
        return {
            re.match(r"[\w.-]+", r)[0].lower().replace("_", "-") for r in requirements
        }

    assert names(needed) - names(lines) == {project["name"]}
