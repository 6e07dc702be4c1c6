"""How fast memory can be read, which bounds a product with one row and so decoding.

CPUs differ in the order of reads that suits them, so several are tried and the fastest counts.
"""

import ctypes
import functools
import itertools
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .harness import interleave, timed
from .packed import noise

BEYOND_CACHE = 512 << 20  # bytes
LINE = 64  # bytes
STREAMS = (1, 2, 4)
LINES_AHEAD = (0, 32, 128)


@functools.cache
def _read_lines():
    source, compiler = Path(__file__).with_name("read_memory.c"), os.environ.get("CC", "cc")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "read_memory.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([*shlex.split(compiler), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library).read_lines
    function.argtypes = [np.ctypeslib.ndpointer(np.uint8), *[ctypes.c_size_t] * 3]
    return function


def fastest_reader(data, threads=1):
    """Return a function that reads an array of bytes from `noise`, a share on each thread."""
    shares, pool = np.array_split(data.reshape(-1, LINE), threads), ThreadPoolExecutor(threads)

    def read(*order):
        list(pool.map(lambda lines: _read_lines()(lines, len(lines), *order), shares))

    orders = itertools.product(STREAMS, LINES_AHEAD)
    times = interleave({order: timed(functools.partial(read, *order)) for order in orders}, 5)
    return functools.partial(read, *min(times, key=times.get))


def read_speed(threads=1):
    """Return the bytes that `threads` threads read in a second."""
    read = timed(fastest_reader(noise(BEYOND_CACHE), threads))
    return BEYOND_CACHE / interleave({"read": read}, 15)["read"]
