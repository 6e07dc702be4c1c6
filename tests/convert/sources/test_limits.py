"""Small files that demand much are refused, in a process whose memory and time are capped."""

import bz2
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from llama_convert.convert import convert
from llama_convert.convert.cli import main
from llama_convert.convert.sources import limits, open_source
from support.source_files import (
    assert_converts,
    assert_refused,
    npy_bytes,
    write_safetensors,
    write_zip,
)

MEMORY, SECONDS = 192 << 20, 10  # for each file, on top of what the imports take
CAPPED = f"""
import json, resource, sys, time
from llama_convert.convert import convert
from llama_convert.format import FormatError

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + {MEMORY}, resource.RLIM_INFINITY))
for path in sys.argv[1:]:
    deadline = int(time.process_time()) + {SECONDS}
    resource.setrlimit(resource.RLIMIT_CPU, (deadline, resource.RLIM_INFINITY))
    try:
        convert(path, path + ".out", threads=1)
        outcome = "converted"
    except FormatError as error:
        outcome = "refused" + str(error).removeprefix(path)
    except Exception as error:
        outcome = repr(error)
    print(json.dumps(outcome), flush=True)
"""


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def number(value):
    return pickle.dumps(value, 2)[2:-1]


def tensor(length=4, stride=1):
    storage = b"(" + text("storage") + b"ctorch\nByteStorage\n" + text("0") + b"NK\4tQ"
    view = b"K\0" + number(length) + b"\x85" + number(stride) + b"\x85"
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + view + b"tR"


def checkpoint(opcodes, method=zipfile.ZIP_DEFLATED):
    members = {"m/data.pkl": b"\x80\2" + opcodes + b".", "m/data/0": b"1234"}
    return lambda path: write_zip(path, members, method)


def model_with(key, value, method=zipfile.ZIP_DEFLATED):
    """A sound model, beside one more entry."""
    model = text("model") + b"}" + text("w") + tensor() + b"s"
    return checkpoint(b"}(" + model + key + value + b"u", method)


def forged(method, packed, size):
    """An npz whose one member holds `packed`, and claims to unpack to `size` bytes."""

    def write(path):
        content = bytearray(write_zip(path, {"w.npy": packed}).read_bytes())
        entry = content.rindex(b"PK\1\2")
        struct.pack_into("<H", content, entry + 10, method)
        struct.pack_into("<I", content, entry + 24, size)
        path.write_bytes(content)

    return write


def npy_header(length):
    return npy_bytes(np.zeros(1, "u1")).replace(b"(1,), }" + b" " * 10, b"(%11d,), }" % length)[:-1]


def deflated_zeros(length, mebibytes):
    deflater = zlib.compressobj(wbits=-15)
    head = deflater.compress(npy_header(length)) + deflater.flush(zlib.Z_FULL_FLUSH)
    block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return head + block * mebibytes + deflater.flush()


def overlong_bzip2(path):
    packed = bz2.compress(npy_header(5000) + bytes(MEMORY))
    forged(zipfile.ZIP_BZIP2, packed, 5128)(path)


def lzma_with_huge_dictionary(path):
    content = write_zip(path, {"w.npy": npy_bytes(np.ones(9))}, zipfile.ZIP_LZMA).read_bytes()
    path.write_bytes(content.replace(b"\x5d\0\0\x80\0", b"\x5d\xff\xff\xff\xff"))
    assert path.read_bytes() != content


def many_floats(path):
    batch = b"(" + number(0.5) * 1000 + b"e"
    model_with(NOTE, b"]" + batch * 9000, zipfile.ZIP_STORED)(path)


DOUBLING = b"2\x86" * 60  # each step pairs the value with itself
NOTE = text("note")
COLLIDING_KEYS = b"".join(number(n * (2**61 - 1)) + b"N" for n in range(60_000))
LONG_KEYS = (text("k" * 400_000) + b"\x94N") * 2 + b"h\0Nh\1N" * 50_000
CASES = {
    "memo index": (checkpoint(b"Nr\xff\xff\xff\x7f"), "memo index"),
    "length of bytes": (checkpoint(b"\x8e" + struct.pack("<Q", 1 << 40)), "truncated"),
    "length of bytearray": (checkpoint(b"\x96" + struct.pack("<Q", 1 << 32)), "truncated"),
    "length of frame": (checkpoint(b"\x95" + struct.pack("<Q", 1 << 40)), "truncated"),
    "extension code": (checkpoint(b"\x82\1"), "extension"),
    "state for a class": (checkpoint(b"ca\nb\n}b"), "damaged"),
    "many steps": (checkpoint(b"}" * 1_000_000), "limit of"),
    "four million dicts": (
        checkpoint(b"]" + (b"(" + b"}" * 1000 + b"e") * 4000, zipfile.ZIP_STORED),
        "--no-limits",
    ),
    "nine million floats": (many_floats, "converted"),
    "many lists": (checkpoint(b"(" + b"]" * 250_000 + b"l"), "no tensors"),
    "large pickle": (checkpoint(b"N" * 20_000_000), "limit of"),
    "shared lists": (checkpoint(tensor() + DOUBLING), "limit"),
    "shared side data": (model_with(NOTE, b"N" + DOUBLING), "converted"),
    "shared arguments": (
        checkpoint(
            b"ca\nb\nq\0(" + b"N" * 50_000 + b"tq\1(" + b"h\0h\1R" * 50_000 + tensor() + b"l"
        ),
        "limit",
    ),
    "deep model": (checkpoint(tensor() + b"\x85" * 100_000), "nesting"),
    "deep side data": (model_with(NOTE, b"N" + b"\x85" * 100_000), "converted"),
    "deep parameters": (
        checkpoint(b"ctorch._utils\n_rebuild_parameter\n" * 5000 + tensor() + b"\x85R" * 5000),
        "malformed",
    ),
    "deep key": (model_with(b"N" + b"\x85" * 200_000, b"N"), "converted"),
    "shared key": (model_with(b"N" + DOUBLING, b"N"), "converted"),
    "shared set member": (model_with(NOTE, b"(N" + DOUBLING + b"\x91"), "converted"),
    "colliding keys": (model_with(NOTE, b"(" + COLLIDING_KEYS + b"d"), "converted"),
    "long keys": (model_with(NOTE, b"ca\nb\n)R(" + LONG_KEYS + b"db"), "converted"),
    "long name": (checkpoint(b"}" + text("n" * 5000) + tensor() + b"s"), "limit of 4096"),
    "huge length": (checkpoint(tensor(10**5000, 0)), "impossible shape"),
    "expanded view": (checkpoint(tensor(1 << 40, 0)), "expand to"),
    "many names": (checkpoint(b"(" + tensor(1 << 27, 0) + b"2" * 5000 + b"l"), "expand to"),
    "deflate": (forged(8, deflated_zeros(3 << 30, 3072), 128 + (3 << 30)), "expand to"),
    "overlong deflate": (forged(8, deflated_zeros(5000, 1024), 5128), "more than the 5128"),
    "short deflate": (forged(8, deflated_zeros(2 << 20, 1), 128 + (2 << 20)), "truncated"),
    "overlong bzip2": (overlong_bzip2, "more than the 5128"),
    "lzma dictionary": (lzma_with_huge_dictionary, "converted"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the caps on memory and time need Linux")
    folder = tmp_path_factory.mktemp("hostile")
    for name, (write, _) in CASES.items():
        write(folder / name)
    command = [sys.executable, "-c", CAPPED, *(str(folder / name) for name in CASES)]
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}  # each arena reserves 64 MiB of the cap
    lines = subprocess.run(command, capture_output=True, env=environment).stdout.splitlines()
    return dict(zip(CASES, map(json.loads, lines), strict=False))


@pytest.mark.parametrize("name", CASES)
def test_hostile_file(outcomes, name):
    outcome = outcomes.get(name, "the process was killed here or before")
    assert outcome.startswith(("refused", "converted"))
    assert CASES[name][1] in outcome


def test_limits_on_tensors_and_assets(tmp_path, monkeypatch):
    header = {name: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for name in "ab"}
    write_safetensors(tmp_path / "model.safetensors", header)
    (tmp_path / "config.json").write_text("{}")
    assert_converts(tmp_path, dict.fromkeys("ab", np.zeros(0, "u1")))
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_TENSORS", 1)
        assert_refused(tmp_path, "2 tensors are over the limit of 1")
    with (tmp_path / "tokenizer.model").open("wb") as asset:
        asset.truncate(limits.MAX_ASSET_BYTES - 1)
    assert_refused(tmp_path, "tokenizer.model", "over the limit")
    assert "tokenizer.model" in open_source(tmp_path, no_limits=True).assets


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_users_bring_is_within_the_limits(tmp_path, protocol):
    model = {"a.w": torch.zeros(1).expand(20_000, 20_000)}
    flags = [True] * 600_000
    torch.save({"model": model, "flags": flags}, tmp_path / "in.pth", pickle_protocol=protocol)
    source = open_source(tmp_path / "in.pth")
    assert (source.tensors["a.w"].nbytes, source.left_out) == (1_600_000_000, ["flags"])


def test_a_tensor_after_many_numbers_keeps_its_index(tmp_path):
    torch.save([*range(2500), torch.ones(2)], tmp_path / "in.pth")
    assert_converts(tmp_path / "in.pth", {"2500": np.ones(2, "f4")})


@pytest.mark.parametrize(
    "write", [CASES["expanded view"][0], model_with(NOTE, b"N" + b"0N" * 600_000)]
)
def test_the_flag_that_a_refusal_names_lifts_the_limit_for_one_call(tmp_path, write):
    assert open_source(write(tmp_path / "in.pth"), no_limits=True).tensors
    assert_refused(tmp_path / "in.pth", "over the limit", "--no-limits")


@pytest.mark.parametrize("command", ["convert IN OUT", "inspect IN", "diff IN IN"])
def test_every_command_that_names_the_flag_takes_it(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "MAX_TENSORS", 0)
    torch.save({"w": torch.ones(2)}, "IN")
    assert CliRunner().invoke(main, f"{command} --no-limits").exit_code == 0
    assert convert("IN", "OUT", no_limits=True).tensors == {"w": ("f32", (2,))}
    assert "add --no-limits" in CliRunner().invoke(main, command).output


@pytest.mark.parametrize("name", ["model.safetensors", "model.bin.index.json", "config.json"])
def test_json_of_millions_of_values_is_refused_unparsed(tmp_path, name):
    content = b'{"a": [' + b"{}," * limits.MAX_JSON_VALUES  # parsing it would be another error
    if name == "config.json":
        torch.save({"w": torch.ones(2)}, tmp_path / "model.pth")
    write = write_safetensors if name.endswith("safetensors") else type(tmp_path).write_bytes
    write(tmp_path / name, content)
    assert_refused(tmp_path, name, "values", "--no-limits")
