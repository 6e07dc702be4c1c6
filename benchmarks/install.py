"""`pip install .` beside that of a git revision: `python -m benchmarks.install [REVISION]`.

Dependencies are left out, since they are the same for both and come from the network.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import report
from .harness import Result, interleave
from .processes import MEGABYTE, run_measured

ROOT = Path(__file__).parent.parent
FIRST_RELEASE = "23749bc"  # the target for the time is set against this
ROUNDS = 3
MOST_MEGABYTES = 600  # for one compiler process


class Install(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: float  # resident bytes of the largest process, which is a compiler


def git(*arguments):
    return subprocess.run(
        ["git", "-C", ROOT, *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


def copy_checkout(folder):
    """Uncommitted changes are copied too, but nothing that was built."""
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.decode().split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def copy_revision(revision, folder):
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=git("archive", revision), check=True)


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def installer(source):
    """Make a contender that installs a fresh copy of `source`, so that it reuses no object."""

    def contender():
        with tempfile.TemporaryDirectory() as scratch:
            copy, target = shutil.copytree(source, Path(scratch, "source")), Path(scratch, "site")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            before = children_cpu_seconds()
            cost = run_measured([*pip, "--target", target, copy])
            return Install(cost.seconds, children_cpu_seconds() - before, cost.peak)

    return contender


def run(revision=FIRST_RELEASE):
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: Path(scratch, name) for name in ("ours", "theirs")}
        copy_checkout(sources["ours"])
        copy_revision(revision, sources["theirs"])
        costs = interleave({name: installer(source) for name, source in sources.items()}, ROUNDS)
    ours, theirs = costs["ours"], costs["theirs"]
    work, target = "`pip install .`", 0.333 if revision == FIRST_RELEASE else None
    yield Result(work, revision, ours.seconds, theirs.seconds, "s", at_most=target, headline=True)
    yield Result(f"{work}: CPU time", revision, ours.cpu_seconds, theirs.cpu_seconds, "s")
    work, megabytes = f"{work}: largest compiler process", ours.peak / MEGABYTE
    yield Result(work, revision, megabytes, theirs.peak / MEGABYTE, "MB")
    yield Result(work, "the limit", megabytes, MOST_MEGABYTES, "MB", at_most=1, headline=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.install")
    parser.add_argument("revision", nargs="?", default=FIRST_RELEASE)
    revision = parser.parse_args().revision
    print(report.HEADING, flush=True)
    for result in run(revision):
        print(report.row(result))


if __name__ == "__main__":
    main()
