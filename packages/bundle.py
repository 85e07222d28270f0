"""Turn a wheel built in the active conda environment into one that stands alone.

auditwheel copies the libraries in and checks the result against manylinux. This
file does what it cannot: the C++ runtime, NVIDIA's wheels and the licences.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

CONDA = Path(os.environ["CONDA_PREFIX"]).resolve()
SITE = Path(sysconfig.get_path("platlib"))
PLATFORM = "manylinux_2_28_x86_64"
NVIDIA = ("cublas", "cudart", "cudnn", "curand", "nccl")
# Names of libraries and of their symbols' versions. Each new one is as long as the
# old, so nothing in a file moves.
PRIVATE_CXX = {"libstdc++": "libstdcxx", "GLIBCXX_": "CAFFECX_", "CXXABI_": "CAFABI_"}
PRIVATE_GCC = {"libgcc_s": "libgcc_c", "GCC_": "CAF_"}


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def is_elf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def conda_libraries(binaries: list[Path]) -> dict[str, Path]:
    """The files of the environment that `binaries` load, by the name that they ask."""
    loaded = re.findall(r"(\S+) => (/.*) \(0x", run("ldd", *binaries))
    names = {name for name, path in loaded if CONDA in Path(path).resolve().parents}
    # ldd lists a file once, whichever of its names are asked for.
    for name in list(names):
        names.update(run("patchelf", "--print-needed", CONDA / "lib" / name).split())
    files = {name: CONDA / "lib" / name for name in names - {"libz.so.1"}}
    # The environment passes LLVM's OpenMP off as GCC's. LLVM's aborts the
    # process when it meets Intel's, which MKL brings.
    files["libgomp.so.1"] = CONDA / "lib/libgomp.so"
    return {name: file.resolve() for name, file in files.items() if file.exists()}


def use_private_runtime(file: Path) -> None:
    """Tie `file` to our copy of libstdc++, under names that nothing else has.

    conda-forge's libraries need a later libstdc++ than manylinux promises, and by
    the time that they load, NumPy has loaded the system's.
    """
    with file.open("r+b") as stream:
        elf = ELFFile(stream)
        strings = elf.get_section_by_name(".dynstr")
        names = strings.data()
        # Exceptions need the system's libgcc. Ours is only for the libraries, such
        # as Highway, that ask it for GCC 12's half-precision arithmetic.
        late_libgcc = re.search(rb"\0GCC_1\d\.", names)
        for old, new in (PRIVATE_CXX | (PRIVATE_GCC if late_libgcc else {})).items():
            names = names.replace(f"\0{old}".encode(), f"\0{new}".encode())
        stream.seek(strings["sh_offset"])
        stream.write(names)
        if not file.name.startswith(PRIVATE_CXX["libstdc++"]):
            return
        # The loader merges "unique" symbols across copies whatever their version,
        # which would corrupt the locales of both. They become ordinary ones.
        table = elf.get_section_by_name(".dynsym")
        symbols = bytearray(table.data())
        for info in range(4, len(symbols), table["sh_entsize"]):
            if symbols[info] >> 4 == 10:  # STB_GNU_UNIQUE to STB_GLOBAL.
                symbols[info] = symbols[info] & 0x0F | 1 << 4
        stream.seek(table["sh_offset"])
        stream.write(symbols)


def private(name: str) -> str:
    stem, dot, version = name.partition(".")
    return (PRIVATE_CXX | PRIVATE_GCC).get(stem, stem) + dot + version


def stage(libraries: dict[str, Path], folder: Path) -> None:
    """Put copies in `folder`, where auditwheel will find them."""
    folder.mkdir()
    for name, file in libraries.items():
        link, copy = folder / private(name), folder / private(file.name)
        if not copy.exists():
            run("strip", "--strip-unneeded", file, "-o", copy)
            use_private_runtime(copy)
            run("patchelf", "--set-rpath", "$ORIGIN", copy)
        if link != copy:
            link.symlink_to(copy.name)


def copy_licences(files: set[Path], folder: Path) -> None:
    """Copy the licences of the conda packages that hold `files`, and list them."""
    wanted = {str(file.relative_to(CONDA)) for file in files}
    # These are compiled into our own binaries.
    wanted.add("include/boost/version.hpp")
    lines = []
    for record in sorted(CONDA.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if wanted.isdisjoint(package["files"]):
            continue
        wanted.difference_update(package["files"])
        name, cached = package["name"], Path(package["extracted_package_dir"])
        texts = [
            *cached.glob("info/licenses/**/*"),
            *cached.glob("share/licenses/**/*"),
        ]
        texts = [text for text in texts if text.is_file()]
        if not texts:
            raise SystemExit(f"{cached} has no licence for {name}.")
        for text in texts:
            copy = folder / name / str(text).partition("/licenses/")[2]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(text, copy)
        lines.append(f"{name} {package['version']}: {package['license']}\n")
    if wanted:
        raise SystemExit(f"No conda package holds {', '.join(wanted)}.")
    pybind11 = next(SITE.glob("pybind11-*.dist-info/**/LICENSE"))
    (folder / "pybind11").mkdir()
    shutil.copy(pybind11, folder / "pybind11")
    heading = (
        "Built by conda-forge, which publishes each package's recipe and source.\n"
    )
    (folder / "BUNDLED.txt").write_text("".join([heading, *lines]))


def set_metadata(tree: Path, cuda: str | None) -> None:
    """Require what this build needs, and name a GPU wheel after its CUDA."""
    (info,) = tree.glob("*.dist-info")
    generated = (tree / "caffe/proto/caffe_pb2.py").read_text()
    protobuf = re.findall(r"Protobuf Python Version: (\S+)", generated)[0]
    needs, label = [f"protobuf>={protobuf}"], ""
    if cuda:
        listed = Path(__file__).with_name(f"cuda{cuda}.txt").read_text()
        needs += [line for line in listed.splitlines() if not line.startswith("#")]
        label = f"+cu{cuda}"
    lines = "".join(f"\nRequires-Dist: {need}" for need in needs)
    text = (info / "METADATA").read_text()
    text = re.sub(r"\nVersion: .*", lambda old: old[0] + label + lines, text, count=1)
    (info / "METADATA").write_text(text)
    info.rename(info.with_stem(info.stem + label))


def bundle(wheel: Path, out: Path, cuda: str | None, scratch: Path) -> None:
    run("wheel", "unpack", wheel, "--dest", scratch)
    (tree,) = scratch.iterdir()
    binaries = [f for f in tree.glob("caffe/**/*") if f.is_file() and is_elf(f)]
    libraries = conda_libraries(binaries)
    stage(libraries, scratch / "libraries")

    # Once installed, the top of the tree is site-packages.
    folders = [lib.relative_to(SITE) for lib in SITE.glob("nvidia/*/lib")]
    folders.insert(0, Path("caffe"))
    for binary in binaries:
        use_private_runtime(binary)
        paths = [f"$ORIGIN/{os.path.relpath(tree / f, binary.parent)}" for f in folders]
        path = ":".join([*paths, str(scratch / "libraries")])
        run("patchelf", "--force-rpath", "--set-rpath", path, binary)

    copy_licences(set(libraries.values()), next(tree.glob("*.dist-info")) / "licenses")
    set_metadata(tree, cuda)
    run("wheel", "pack", tree, "--dest-dir", scratch)
    excluded = [f"--exclude=lib{name}.so.*" for name in NVIDIA]
    options = ["--plat", PLATFORM, "--only-plat", "--wheel-dir", str(out), *excluded]
    run("auditwheel", "repair", *options, *scratch.glob("*.whl"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("out", type=Path, help="the folder for the new wheel")
    parser.add_argument("--cuda", help="CUDA's major version, for a GPU wheel")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle(arguments.wheel, arguments.out, arguments.cuda, Path(scratch))
