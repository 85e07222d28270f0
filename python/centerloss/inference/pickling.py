"""The files that a model needs, as bytes, so that its pickle works without its run."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from centerloss.run import MARKER, Run

_NEEDED = (
    *(MARKER, "deploy.prototxt", "history.json", "frozen-*"),
    *("calibration-*/*", "rejection-*/*"),
)


def pack(run: Run, weights: Path, write: Callable[[Path], None]) -> dict[str, Any]:
    """`write` writes the model's present weights, which began as the file `weights`."""
    paths = [path for name in _NEEDED for path in run.path.glob(name) if path.is_file()]
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder, "weights"))
        return {
            "path": str(run.path),
            "files": {str(p.relative_to(run.path)): p.read_bytes() for p in paths},
            "weights_path": str(weights.resolve()),
            "weights": file.read_bytes(),
        }


def unpack(packed: dict[str, Any]) -> tuple[Path, Path, Any]:
    """The run and its weights: the originals, if they are there and unchanged, or else
    a copy that lasts as long as the third value does."""
    run, weights = Path(packed["path"]), Path(packed["weights_path"])
    files = {run / name: content for name, content in packed["files"].items()}
    files[weights] = packed["weights"]
    if all(p.is_file() and p.read_bytes() == content for p, content in files.items()):
        return run, weights, None
    copy = tempfile.TemporaryDirectory(prefix="centerloss-")
    run, weights = Path(copy.name), Path(copy.name, "model.caffemodel")
    for name, content in {**packed["files"], weights.name: packed["weights"]}.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_bytes(content)
    return run, weights, copy
