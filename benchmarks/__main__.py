"""Run the benchmarks: `python -m benchmarks [--write] [NAME]...`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from . import report

NAMES = [
    "calibration",
    "calibration_large",
    "codebooks",
    "packaging",
    "quantizing",
    "conversion",
    "merging",
    "verify",
    "decoding",
    "families",
    "embedding",
    "mixture",
    "loading",
    "matmul",
    "install",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--write", action="store_true", help="update the manual's tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    print(report.HEADING, flush=True)
    for name in arguments.names or NAMES:
        # A process each, so that no benchmark inherits another's threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(report.collect, name).result()
        if arguments.write:
            report.write(name)


if __name__ == "__main__":
    main()
