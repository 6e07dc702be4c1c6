"""Fuzz the parsers: `python -m fuzz [--seconds N] [--jobs N] [TARGET]...`.

Corpora, logs and findings stay in build/fuzz. A TMPDIR in memory makes it much faster.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .seeds import write_seeds
from .targets import TARGETS

WORK = Path(__file__).parent.parent / "build" / "fuzz"
LIMITS = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=20000"]


def fuzz(name, folder, seconds):
    command = [sys.executable, "-m", "fuzz.worker", name, folder, WORK / name, *LIMITS]
    command += [f"-max_total_time={seconds}", f"-artifact_prefix={WORK / name}-"]
    log = WORK / f"{name}.log"
    with log.open("wb") as output:
        failed = subprocess.run(command, stdout=output, stderr=output).returncode
    outcome = f"FAILED, see {log}" if failed else log.read_bytes().splitlines()[-1].decode()
    print(f"{name}: {outcome}", flush=True)
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    names = arguments.names or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        for name in names:
            Path(scratch, name).mkdir()
            (WORK / name).mkdir(parents=True, exist_ok=True)
            write_seeds(name, Path(scratch, name), WORK / name)
        runs = [pool.submit(fuzz, name, Path(scratch, name), arguments.seconds) for name in names]
        return int(any(run.result() for run in runs))


sys.exit(main())
