"""make gpu-check: runs the named parts, or all, and says which passed, failed or could not run.

It imports nothing of torch's or ours, so that it can say what a machine lacks.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "could not run"
GRACE_SECONDS = 5  # for an interrupted step to say where it was
_PROBE_SECONDS = 70


class Step(NamedTuple):
    name: str
    seconds: float  # which include looking for what it needs
    command: list[str]
    needs: tuple[str, ...] = ()  # functions of needs.py


def _tests(seconds, *files, needs=()):
    # The suite's own conftest.py hides the GPUs, and needs packages that these tests do not.
    scope = "--confcutdir=tests/cuda" if files[0].startswith("cuda/") else "--noconftest"
    options = [scope, "-p", "tests.cuda.at_once", "-v", "--tb=short", "--no-summary"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{file}" for file in files)]
    return Step(" ".join(files), seconds, command, ("packages", *needs))


def _benchmark(seconds, name, *needs):
    command = [sys.executable, "-m", "benchmarks.gpu", name]
    return Step(name, seconds, command, ("packages", *needs))


def _sanitizer(tool):
    # With torch's cache, an overrun would land in memory that the sanitizer takes for valid.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
    command += ["--error-exitcode", "1", "--kernel-name", "kns=fusedcomm"]
    command += [sys.executable, "-m", "tests.cuda.kernel_checks"]
    return Step(tool, 80, command, ("packages", "kernels", "sanitizer"))


_INSTALL = "pip install --quiet --no-index --no-deps --no-build-isolation --editable ."
BUILD = Step(
    "fusedcomm",
    120,
    [sys.executable, "-m", *_INSTALL.split(), "--config-settings", "build-dir=build/gpu-check"],
)
# The most telling come first. With the build, each part ends within 8 minutes.
PARTS = {
    "links": [_tests(300, "cuda/test_links.py", "cuda/test_memory.py", needs=["kernels"])],
    "training": [
        _tests(300, "cuda/test_training.py", "cuda/test_options.py", "cuda/test_not_finite.py")
    ],
    "resume": [_tests(300, "cuda/test_resume.py")],
    "speed": [
        _benchmark(150, "two-ranks", "nccl"),
        _benchmark(90, "one-rank"),
        _benchmark(50, "kernels", "kernels"),
    ],
    "faults": [_tests(300, "cuda/test_nccl.py", "cuda/test_nccl_group.py")],
    "interfaces": [
        _tests(240, "cuda/test_interfaces.py", needs=["kernels"]),
        _tests(60, "test_parallel.py"),
    ],
    "kernels": [
        _tests(130, "cuda/test_kernels.py", needs=["kernels"]),
        _sanitizer("memcheck"),
        _sanitizer("racecheck"),
    ],
}


def run(command, seconds, **options):
    """Its exit code, or None if it had to be interrupted. Nothing that it started outlives it."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@functools.cache
def lack(need):
    """Why the machine does not meet this need, or nothing."""
    with tempfile.TemporaryFile("w+") as said:
        command = [sys.executable, "-m", "tests.cuda.needs", need]
        code = run(command, _PROBE_SECONDS, stdout=said, stderr=said)
        said.seek(0)
        last = said.read().strip().rpartition("\n")[2]
    if code is None:
        return f"looking for {need} took over {_PROBE_SECONDS} s"
    return "" if code == 0 else last or f"looking for {need} ended with code {code}"


def take(step):
    """The verdict, and the reason for it or the time taken."""
    began = time.monotonic()
    if reason := next(filter(None, map(lack, step.needs)), ""):
        return NOT_RUN, reason
    code = run(step.command, step.seconds - (time.monotonic() - began))
    if code is None:
        return FAILED, f"it was interrupted after {step.seconds:g} s"
    if code:
        return FAILED, f"it ended with code {code}"
    return PASSED, f"{time.monotonic() - began:.0f} s"


def check(parts):
    """Prints each verdict as it falls and all at the end. Returns the verdicts."""
    verdicts, lines = [], []
    for part, steps in parts.items():
        for step in steps:
            print(f"\n=== {part}: {step.name}", flush=True)
            verdict, reason = take(step)
            verdicts.append(verdict)
            lines.append(f"{part:12}{step.name:47} {verdict}: {reason}")
            print(lines[-1], flush=True)
    print("\n=== Summary", *lines, sep="\n")
    return verdicts


def main(names):
    if unknown := [name for name in names if name not in PARTS]:
        return f"There is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}."
    if reason := lack("gpu"):
        return f"No part can run: {reason}"
    built, *verdicts = check({"build": [BUILD]} | {name: PARTS[name] for name in names or PARTS})
    return int(FAILED in (built, *verdicts) or PASSED not in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
