"""Time and peak memory of whole processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .harness import reclaim_memory

COMMAND = [Path(sys.executable).with_name("llama-convert")]
MEGABYTE = 1e6

# A child's peak starts at its parent's size, so the parent must be a small process.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print("", time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    peak: float  # resident bytes, mapped files included
    work: float = 0  # the seconds that a command which times itself reported


def _launch(command):
    """Return the words that a command printed, then its seconds and its peak in kibibytes."""
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return done.stdout.split()


def run_measured(command):
    *_, seconds, kibibytes = _launch(command)
    return Cost(float(seconds), int(kibibytes) * 1024)


def timed_python(imports, work, **paths):
    """Return a command that prints the seconds of `work`, with each of `paths` as a variable."""
    variables = [f"{name} = {str(path)!r}" for name, path in paths.items()]
    timed = ["start = time.perf_counter()", work, "print(time.perf_counter() - start)"]
    return [sys.executable, "-c", "\n".join(["import time", imports, *variables, *timed])]


def run_timing_itself(command):
    """Measure a command that times its own work, and prints the seconds last."""
    *_, work, seconds, kibibytes = _launch(command)
    return Cost(float(seconds), int(kibibytes) * 1024, float(work))


def writer(commands, output, run=run_measured, scratch=()):
    """Make a contender that runs commands which write `output`, starting on an idle disk."""

    def contender():
        shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        os.sync()
        reclaim_memory()
        seconds, peaks, work = zip(*map(run, commands), strict=True)
        for path in scratch:
            path.unlink(missing_ok=True)
        return Cost(sum(seconds), max(peaks), sum(work))

    return contender
