"""Time a whole job, from folders of images to a fine-tuned net's test accuracy.

Ours is three commands. The peer, whole_job_torch.py, is the script that one would write
with timm and PyTorch, and it is given the recipe that our run chose.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from centerloss.run import Run


def timed(*arguments: object) -> tuple[float, float, str]:
    """A Python program's seconds, its largest process in MB, and what it printed."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed")
        output.seek(0)
        return time.perf_counter() - start, usage.ru_maxrss / 1024, output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds train/CLASS/ and test/CLASS/")
    parser.add_argument("--model", default="mobilenetv3_large_100.ra_in1k")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--precision", choices=["float32", "bf16"], default="float32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, run, scores = (Path(folder, name) for name in ("data", "run", "scores"))
        settings = ["--weights", f"timm/{options.model}", "--steps", options.steps]
        settings += ["--hold-out", 0, "--precision", options.precision]
        commands = [
            ["convert", options.images, data, "--size", options.size],
            ["train", data / "train", run, *settings],
            ["evaluate", run, data / "test", "--out", scores],
        ]
        ours = [timed("-m", "centerloss", *command) for command in commands]
        figures = json.loads((scores / "evaluation.json").read_bytes())["trained"][
            "softmax"
        ]
        recipe = json.dumps(Run.open(run).own_recipe.to_json())
    script = Path(__file__).with_name("whole_job_torch.py")
    peer = timed(script, options.images, options.model, options.size, recipe)
    parts = (
        f"{c[0]} {seconds:.1f}" for c, (seconds, *_) in zip(commands, ours, strict=True)
    )
    print("| Contender | Seconds | Peak memory, MB | Accuracy |\n|---|--:|--:|--:|")
    print(
        f"| Ours ({', '.join(parts)}) | {sum(each[0] for each in ours):.1f} "
        f"| {max(each[1] for each in ours):.0f} | {figures['top1']:.2%} |"
    )
    print(
        f"| timm and PyTorch | {peer[0]:.1f} | {peer[1]:.0f} | {float(peer[2]):.2%} |"
    )


if __name__ == "__main__":
    main()
