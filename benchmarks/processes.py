"""Time and peak memory of whole processes."""

import subprocess
import sys
from pathlib import Path

COMMAND = [Path(sys.executable).with_name("llama-convert")]

# A child's peak starts at its parent's size, so the parent must be a small process.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_measured(command):
    """Give the seconds that a command takes and its peak resident bytes."""
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    seconds, kibibytes = done.stdout.split()
    return float(seconds), int(kibibytes) * 1024
