"""Run the benchmarks: `python -m benchmarks [--write] [NAME]...`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from . import report

NAMES = [
    "quantizing",
    "calibration",
    "calibration_large",
    "conversion",
    "merging",
    "strided",
    "growth",
    "verify",
    "extents",
    "loading",
    "workers",
    "reorder",
    "matmul",
    "kernels",
    "decoding",
    "embedding",
    "busy_host",
    "state",
    "experts",
    "mixture",
    "install",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    unmeasured = [name for name in NAMES if not report.results_file(name).exists()]
    if arguments.write and (missing := set(unmeasured) - set(arguments.names or NAMES)):
        parser.error(f"--write needs results of these too: {', '.join(sorted(missing))}")
    print(report.HEADING, flush=True)
    for name in arguments.names or NAMES:
        # A process each, so that no benchmark inherits another's threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(report.collect, name).result()
    if arguments.write:
        report.write(NAMES)


if __name__ == "__main__":
    main()
