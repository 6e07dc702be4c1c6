"""No argument can make the C code touch memory that it was not given."""

import os
import subprocess
import sys

import numpy as np
import pytest

from llama_convert import native
from llama_convert.native import _core

PLAIN = (1, 0)
Q8_0, Q4_K = native.BLOCK_TYPES["q8_0"].id, native.BLOCK_TYPES["q4_K"].id


def floats(count):
    return np.zeros(count, np.float32)


def octets(count):
    return np.zeros(count, np.uint8)


def matrix(size=16 * 34, shape=(3, 32), tiling=PLAIN, dtype="q8_0"):
    return native.matrix(dtype, octets(size), shape, tiling, 1.0, 0.0)


SHARED = floats(64)
REFUSED = [
    (lambda: native.cast(floats(4), floats(3)), "differ in length"),
    (lambda: native.cast(SHARED[:8], SHARED[4:12]), "overlap"),
    (lambda: native.cast(floats(8)[::2], floats(4)), "contiguous"),
    (lambda: native.cast(floats(4), np.frombuffer(bytes(16), np.float32)), "read-only"),
    (lambda: native.cast(np.zeros(4), floats(4)), "not float64"),
    (lambda: native.max_abs(floats(4).astype(">f4")), "not >f4"),
    (lambda: native.quantize_blocks("q8_0", floats(33), octets(34)), "whole blocks"),
    (lambda: native.quantize_blocks("q8_0", floats(32), octets(18)), "differ in length"),
    (lambda: native.quantize_blocks("q4_K", floats(32), octets(18)), "not q4_K"),
    (lambda: native.dequantize_blocks("q4_0", octets(18), floats(64)), "differ in length"),
    (lambda: native.dequantize_blocks("q4_0", octets(18), np.zeros(32, np.float16)), "float32"),
    (lambda: native.quantize_integers(floats(4), 1, np.zeros(2, np.int16)), "differ in length"),
    (lambda: native.reorder(octets(32), octets(16), 4, PLAIN, (4, 4)), "differ in length"),
    (lambda: native.reorder(octets(24), octets(24), 4, PLAIN, (4, 4)), "whole tiles"),
    (lambda: native.reorder(octets(24), octets(24), 6, PLAIN, (4, 4)), "whole runs"),
    (lambda: native.reorder(octets(24), octets(24), 0, PLAIN, (4, 4)), "whole runs"),
    (lambda: native.reorder(octets(24), octets(24), 8, PLAIN, (3, 4)), "no such tiling"),
    (lambda: native.reorder(octets(128), octets(128), 16, (8, 16), (4, 4)), "different types"),
    (lambda: native.reorder(SHARED[:8], SHARED[4:12], 8, PLAIN, (4, 4)), "overlap"),
    (lambda: matrix(size=16 * 34 - 1), "too short"),
    (lambda: matrix(shape=(17, 32)), "too short"),
    (lambda: matrix(shape=(2**64 - 1, 32)), "too short"),
    (lambda: matrix(shape=(-1, 32)), "negative"),
    (lambda: matrix(shape=(3, 31)), "cannot hold"),
    (lambda: matrix(shape=(3, 0)), "cannot hold"),
    (lambda: matrix(shape=(1, 2**17 + 32)), "cannot hold"),
    (lambda: matrix(dtype="intgemm8"), "too short"),
    (lambda: matrix(tiling=(8, 16)), "another type"),
    (lambda: native.matmul(floats(33), matrix(), None, floats(3), 1), "whole rows"),
    (lambda: native.matmul(floats(64), matrix(), None, floats(3), 1), "out has the wrong size"),
    (lambda: native.matmul(floats(32), matrix(), floats(2), floats(3), 1), "bias has the wrong"),
    (lambda: native.matmul(floats(32), object(), None, floats(3), 1), "PyCapsule"),
    (lambda: native.matmul(floats(32)), "expected 5 arguments"),
    (lambda: native.dequantize_rows(matrix(), np.zeros(2, np.int64), floats(32)), "differ"),
    (lambda: _core.quantize_blocks(Q4_K, _core.F32, floats(256), octets(144)), "round_blocks"),
    (lambda: _core.scale_plane_matrix(Q4_K, octets(16 * 144), 3, 256, *PLAIN), "no scale plane"),
    (lambda: _core.gguf_matrix(Q8_0, octets(34), 1, 32, 1), "not stored as GGUF"),
    (lambda: _core.round_blocks(len(native.BLOCK_TYPES), 0, floats(0), None, octets(0)), "choice"),
    (lambda: _core.max_abs(3, floats(1)), "no such choice"),
    (lambda: _core.max_abs(_core.F32, octets(5)), "whole floats"),
    (lambda: _core.select_isa(len(native.supported_isas())), "no such choice"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused(call, message):
    with pytest.raises((ValueError, TypeError, OverflowError), match=message):
        call()


def test_buffers_are_held_exactly_as_long_as_they_are_needed():
    slab = bytearray(16 * 34)
    with pytest.raises(ValueError, match="too short"):
        native.matrix("q8_0", slab, (17, 32), PLAIN, 0, 0)
    held = native.matrix("q8_0", slab, (16, 32), PLAIN, 0, 0)
    with pytest.raises(BufferError):
        slab.clear()
    del held
    slab.clear()


def isa_under(limit):
    code = "from llama_convert import native; print(native.isa(), *native.supported_isas())"
    environment = os.environ | {"LLAMA_CONVERT_ISA": limit}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_the_environment_only_lowers_the_isa():
    for limit, index in [("portable", 0), ("avx512vnni", -1), (" SSSE3 ", 1)]:
        chosen, *supported = isa_under(limit).stdout.split()
        assert chosen == supported[min(index, len(supported) - 1)]


def test_an_unknown_isa_is_an_error():
    assert "LLAMA_CONVERT_ISA is 'avx3'; unset it or use portable" in isa_under("avx3").stderr


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 1000])
def test_an_uncached_copy_touches_exactly_its_target(size):
    source = np.arange(1, size + 2).astype(np.uint8)[1:]
    for lead in range(65):
        room = octets(size + 130)
        native.copy_uncached(source, room[lead : lead + size])
        assert room.tobytes() == bytes(lead) + source.tobytes() + bytes(130 - lead)
    with pytest.raises(ValueError, match="differ in length"):
        native.copy_uncached(source, room)
    with pytest.raises(ValueError, match="overlap"):
        native.copy_uncached(room[1:], room[:-1])
