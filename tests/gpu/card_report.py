"""Run the GPU tests and benchmarks for ten minutes at most, and write one report."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parents[2]
MACHINE = [
    "git describe --always --dirty",
    "nvidia-smi --query-gpu=name,compute_cap,memory.total,driver_version --format=csv",
    "nvcc --version | tail -n 2",
    "pip list 2>&1 | grep -i -e '^torch ' -e cudnn -e cublas -e nccl",
    "nproc",
]


@dataclass(frozen=True)
class Check:
    name: str
    command: str
    seconds: float  # Its share. Time that earlier checks left is added to it.
    lines: int = 3  # Of its output, if it passes.
    needs_hardware: bool = False
    program: str = "sh"


def checks(build):
    """The most telling first."""
    python = shlex.quote(sys.executable)
    pytest = f"{python} -m pytest -q --tb=short -m gpu"
    whole_nets = "random or plan or training or devices"
    ours = f"{build}/unit_tests --gtest_brief=1 --gtest_filter="
    steps = f"{python} benchmarks/training_step.py --gpu --rounds 3"
    layer = f"{python} benchmarks/layer_step.py {build}/liblayer_step.so --gpu"
    sanitizer = "compute-sanitizer --error-exitcode 1 --tool"
    floats = "--gtest_filter='*/2.*:*GPU*/0.*:CuDNN*/0.*'"
    measured = {"lines": 60, "needs_hardware": True}
    sanitized = {"needs_hardware": True, "program": "compute-sanitizer"}
    return [
        Check("Our kernels and layers", f"{ours}'-Convolvers.*'", 30),
        Check("Whole nets, with and without graphs", f"{pytest} -k '{whole_nets}'", 90),
        Check("ResNet-50 beside PyTorch", f"{steps} resnet50", 70, **measured),
        Check("The other GPU tests", f"{pytest} -k 'not ({whole_nets})'", 70),
        Check("memcheck", f"{sanitizer} memcheck {ours}'*Kernel*'", 30, **sanitized),
        Check("racecheck", f"{sanitizer} racecheck {ours}'*Kernel*'", 30, **sanitized),
        Check(
            "The layer beside PyTorch",
            f"{layer} --only '^(256, 512, 10572|65536, (256|512).*)$'",
            70,
            **measured,
        ),
        Check(
            "Other nets beside PyTorch",
            f"{steps} resnet50-256 lenet++ face",
            170,
            **measured,
        ),
        Check(
            "Caffe's own GPU tests",
            f"sh tests/caffe_suite.sh {build} {floats}",
            40,
        ),
    ]


def run(command, seconds):
    """The exit status, or None if it ran out of time, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        job = subprocess.Popen(
            command, shell=True, cwd=PROJECT, stdout=log, stderr=log, process_group=0
        )
        try:
            status = job.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        log.seek(0)
        return status, log.read().strip()


def block(text, lines):
    return "\n".join(["```", *text.splitlines()[-lines:], "```"])


def report(checks, seconds, simulated):
    """Yields the report's sections, and whether each failed or is unfinished."""
    if simulated:
        title = "# GPU report: a SIMULATED card, which shows nothing of a real one"
        yield title, False
    else:
        machine = "\n".join(run(command, 10)[1] for command in MACHINE)
        yield f"# GPU report\n\n{block(machine, 30)}", False
    deadline, shares = time.monotonic(), sum(check.seconds for check in checks)
    for check in checks:
        start = time.monotonic()
        deadline += seconds * check.seconds / shares
        if check.needs_hardware and simulated:
            yield f"## {check.name}: skipped, needs a real card", False
        elif not shutil.which(check.program):
            yield f"## {check.name}: skipped, needs {check.program}", False
        else:
            status, output = run(check.command, deadline - start)
            verdict = {0: "passed", None: "UNFINISHED"}.get(status, "FAILED")
            took = "" if simulated else f", {time.monotonic() - start:.0f} s"
            shown = block(output, check.lines if status == 0 else 60)
            rerun = "" if status == 0 else f"`{check.command}`\n\n"
            yield f"## {check.name}: {verdict}{took}\n\n{rerun}{shown}", status != 0


def main():
    import simulated_card

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=PROJECT / "build/card-report.md")
    options = parser.parse_args()
    todo = checks(shlex.quote(os.environ["CAFFE_BUILD"]))
    failed = False
    with options.out.open("w") as out:
        for text, bad in report(todo, 60 * options.minutes, simulated_card.PRESENT):
            print(text.splitlines()[0].lstrip("# "), flush=True)
            print(text, end="\n\n", file=out, flush=True)
            failed |= bad
    print(f"The report is in {options.out}")
    sys.exit(failed)


if __name__ == "__main__":
    sys.path.append(str(PROJECT / "tests"))
    main()
