"""Take a generated set of a million classes through each command, and a kill.

It needs about 7 GB of memory, and 30 GB of disk in the temporary folder.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workflows import run

VALUES, EACH, TESTED, STEPS = 32, 2, 1000, 200
RECIPE = (
    f"--loss cosface+center --sampled-classes 8192 --batch-size 256 --per-class {EACH} "
    f"--feature-width 512 --steps {STEPS}"
)


def write_sets(folder: Path, classes: int) -> None:
    """A class is a random vector, and its records are that with noise."""
    random = np.random.default_rng(0)
    means = random.standard_normal((classes, VALUES), dtype=np.float32)
    parts = {
        "train": np.arange(classes).repeat(EACH),
        "test": random.choice(classes, TESTED // EACH, replace=False).repeat(EACH),
    }
    for name, labels in parts.items():
        noise = random.standard_normal((len(labels), VALUES), dtype=np.float32)
        np.savez(folder / name, vectors=means[labels] + 0.1 * noise, labels=labels)


def kill_after_a_snapshot(arguments: str, folder: Path) -> str:
    def states() -> set[Path]:
        return set((folder / "run" / "snapshots").glob("model*.solverstate*"))

    earlier, began = states(), time.perf_counter()
    command = [sys.executable, "-m", "centerloss", *arguments.split()]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        while not states() - earlier:
            if process.poll() is not None:
                sys.exit(f"{arguments} ended before it could be killed")
            time.sleep(0.05)
        process.kill()
    return f"{time.perf_counter() - began:7.1f} s, killed"


JOBS = [
    (run, "convert train.npz data"),
    (kill_after_a_snapshot, f"train data run {RECIPE} --snapshot-seconds 1"),
    (run, "train data run --resume"),
    (run, "evaluate run test.npz --out scores"),
    (run, "predict run test.npz"),
    (run, "enrol run gallery data"),
    (run, "predict run test.npz --gallery gallery --far 1"),
    (run, f"train data tuned {RECIPE} --weights run"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_sets(folder, options.classes)
        for job, arguments in JOBS:
            shown = arguments.replace(RECIPE, "RECIPE")
            print(f"{shown:52}{job(arguments, folder)}", flush=True)
        trained = json.loads((folder / "run" / "run.json").read_text())["trained_steps"]
        if trained != STEPS:
            sys.exit(f"the resumed run has {trained} steps, not {STEPS}")


if __name__ == "__main__":
    main()
