"""The C reader and the Python reader accept the same files and find the same things in them."""

import itertools
import random
import struct
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.format.container import Container
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.validation import Checks, check_data
from support import golden
from support.defects import DATA_DEFECTS, DEFECTS
from support.editing import Editor, resign
from support.spec_reader import FORM, HEADER, RECORD, SpecFile, split_index

MUTANTS_A_FILE = 700


def python_contents(container):
    """Return what report.c prints of a file, as the Python reader sees it."""
    header, index = container.header, container.index
    records = []
    for number, name in enumerate(index.names):
        spec, record = index.spec(number), index.records[number]
        family = 1 if spec.dtype.in_planes else 2 if spec.dtype.stored_as_gguf else 0
        numbers = [family, spec.transposed, spec.stacked, *spec.tiling, index.offset(number)]
        numbers += [spec.size, spec.slabs, spec.stride, spec.units, spec.unit_bytes]
        numbers += [
            spec.side_unit_bytes,
            *record[["owner", "expert_layer", "expert_number"]].item(),
        ]
        multipliers = [*record[["multiplier", "activation_multiplier"]].item()]
        records.append(
            [name.encode().hex(), spec.dtype.name, [*spec.shape], numbers, multipliers, 1]
        )
    return {
        "labels": [header.dtype, header.layout, header.kind],
        "ids": [header.content_id.hex(), header.parent_id.hex()],
        "counts": [header.tensor_count, header.asset_count],
        "records": records,
    }


def c_contents(found):
    fields = ("name", "dtype", "shape", "numbers", "multipliers", "found")
    records = [[record[field] for field in fields] for record in found["records"]]
    return {key: found[key] for key in ("labels", "ids", "counts")} | {"records": records}


def check_agreement(c_reader, data):
    """Return the C reader's status, having held it against the Python reader."""
    found = c_reader(data)
    try:
        container = Container(data, "file", exact=True)
    except FormatError as error:
        if "duplicate name" not in str(error):
            assert found["on_disk"] != "OK", error
            assert found["upgrade"] == ("upgrade llama-convert" in str(error)), error
        return found["on_disk"]
    assert found["on_disk"] == found["without_digests"] == "OK"
    assert c_contents(found) == python_contents(container)
    try:
        with mock.patch.object(Checks, "check_id"):  # the C reader does not work the id out
            check_data(container)
    except FormatError as error:
        assert found["verified"] in ("BAD_DATA_CHECKSUM", "BAD_PADDING"), error
    else:
        assert found["verified"] == "OK"
    return found["verified"]


def fingerprint(entry):
    planes = np.concatenate([np.hstack(slab).ravel() for slab in entry.planes(portable=True)])
    return int((planes * np.arange(1, planes.size + 1, dtype=np.uint64)).sum())


@pytest.mark.parametrize("name", golden.FILES)
def test_good_files(name, c_reader):
    data = golden.read(name)
    assert check_agreement(c_reader, data) == "OK"
    found = [record["fingerprint"] for record in c_reader(data)["records"]]
    assert found == [fingerprint(entry) for entry in SpecFile(data).entries]


def test_a_file_at_the_limits(c_reader, tmp_path):
    tensors = {
        "n" * 4096: np.empty((1 << 42, 0), np.uint8),
        "long rows": np.ones((17, 1 << 17), np.float32),  # 16 of them are more than a piece
        "large element": np.array(b"x", "S1048576"),
    }
    save(tensors, tmp_path / "floats.bin")
    convert(tmp_path / "floats.bin", tmp_path / "model.bin", tensor_types={"long rows": "q8_0"})
    assert check_agreement(c_reader, (tmp_path / "model.bin").read_bytes()) == "OK"


@pytest.mark.parametrize(("size", "status"), [(1 << 27, "BAD_OFFSET"), (1 + 2**27, "OVER_LIMIT")])
def test_the_limit_on_metadata(size, status, c_reader):
    editor = Editor(golden.read("state")).set_form("metadata", shape=(size,))
    assert c_reader(editor.set_record("metadata", size=size).tobytes())["on_disk"] == status


def test_a_buffer_may_be_longer_than_its_file(c_reader):
    found = c_reader(golden.read("plain") + b"\xff" * 100)
    assert (found["without_digests"], found["verified"]) == ("OK", "OK")


def test_each_defect_has_its_status(c_reader, statuses):
    found, expected = {}, {}
    for name, defect in DEFECTS.items():
        report = c_reader(defect.tobytes())
        found[name] = report["verified" if name in DATA_DEFECTS else "on_disk"]
        expected[name] = defect.status
        assert ("upgrade llama-convert" in report["text"]) == defect.status.startswith("UPGRADE")
        if name not in ("header", "index", "trailing byte"):
            assert report["without_digests"] == report["on_disk"], name
    assert found == expected
    assert set(statuses.values()) - set(found.values()) == {"CANNOT_VERIFY"}


@pytest.mark.parametrize(
    ("defect", "tensor"), [("no alpha", "intgemm8shiftedAlpha"), ("side plane", "q4_0")]
)
def test_the_record_at_fault_is_reported(defect, tensor, c_reader):
    number = Editor(golden.read(DEFECTS[defect].base)).number(tensor)
    assert c_reader(DEFECTS[defect].tobytes())["bad_record"] == number


def test_truncations(c_reader):
    data = golden.read("state")
    assert {check_agreement(c_reader, data[:size]) for size in range(len(data))} == {"TRUNCATED"}


def test_names_of_types(c_reader):
    counts = ["", "0", "1", "2", "02", "10", "262144", "262145", "1048576", "1048577"]
    counts += ["999999999", "1000000000", "4294967297", "-1", "+2"]
    units = [*"YMWDhmsBSd", *(prefix + "s" for prefix in "munpfak"), "sm", "generic", "s]", "s/2"]
    names = [
        *DTYPES,
        "none",
        "M8",
        "m8",
        "M4",
        "M",
        "M8[",
        "M8[]",
        "M8[s",
        "m8s",
        "S3x",
        "q8",
        "V4",
    ]
    names += [kind + count for kind in "SU" for count in counts]
    names += [f"M8[{count}{unit}]" for count, unit in itertools.product(counts, units)]
    editor = Editor(golden.read("state"))
    outcomes = Counter(
        check_agreement(c_reader, editor.set_header(dtype=name.encode()).tobytes())
        for name in names
    )
    assert set(outcomes) == {"OK", "UPGRADE_DTYPE"}


def test_utf8(c_reader):
    firsts = b"\x7f\x80\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xf8\xff"
    seconds, tails = b"\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0", [b"", b"\x80", b"\xbf\xbf", b"\x80a"]
    data = golden.read("state")
    outcomes = {
        check_agreement(c_reader, Editor(data).rename("keys", bytes(start) + tail).tobytes())
        for *start, tail in itertools.product(firsts, seconds, tails)
    }
    assert outcomes == {"OK", "BAD_NAME"}


def numeric_fields(data):
    """Return (offset, bytes) of the numbers in the header, the records and the forms."""
    _, records, specs, _, _ = split_index(data)
    header = [
        (8, 4),
        (12, 4),
        (64, 8),
        (72, 8),
        (80, 8),
        (88, 4),
        (92, 4),
        (96, 4),
        (100, 4),
        (104, 8),
    ]
    record = [(0, 8), (8, 8), *((at, 4) for at in range(16, 48, 4))]
    spec = [*((at, 1) for at in range(24, 28)), *((at, 8) for at in range(32, 64, 8))]
    specs_at = HEADER.size + len(records) * RECORD.size
    record_starts = range(HEADER.size, specs_at, RECORD.size)
    spec_starts = range(specs_at, specs_at + len(specs) * FORM.size, FORM.size)
    return [([0], header), (record_starts, record), (spec_starts, spec)]


def mutate(data, tables, index_end, rng):
    """Change one thing in place, in ways that tend to land on either side of a rule."""
    starts, fields = rng.choices(tables, weights=[1, 6, 3])[0]
    start, (within, size) = rng.choice(starts), rng.choice(fields)
    at, other, top = start + within, rng.choice(starts), 1 << 8 * size
    old = int.from_bytes(data[at : at + size], "little")
    match rng.randrange(8):
        case 0:
            data[rng.randrange(index_end)] ^= 1 << rng.randrange(8)
            return
        case 1:
            name = rng.choice(list(DTYPES)).encode()
            struct.pack_into("24s", data, rng.choice(tables[2][0]), name)
            return
        case 2:  # a tie, where these are records: all but the name
            data[start : start + 16] = data[other : other + 16]
            data[start + 20 : start + 48] = data[other + 20 : other + 48]
            return
        case 3:
            new = int.from_bytes(data[other + within :][:size], "little")
        case 4:
            new = rng.choice([0, 1, 2, 3, top // 2, top - 64, top - 1, 1 << 42])
        case 5:
            new = old ^ 1 << rng.randrange(8 * size)
        case _:
            new = old + rng.choice([1, -1]) * rng.choice([1, 16, 32, 64, 4096])
    data[at : at + size] = (new % top).to_bytes(size, "little")


@pytest.mark.parametrize("name", ["plain", "packed-ssse3", "experts", "opaque", "variant", "state"])
def test_mutations(name, c_reader):
    original, rng, outcomes = golden.read(name), random.Random(name), Counter()
    tables, index_end = numeric_fields(original), SpecFile(original).index_end
    for _ in range(MUTANTS_A_FILE):
        data = bytearray(original)
        mutate(data, tables, index_end, rng)
        if rng.random() < 0.1:  # cut short, under a header that owns up to it
            del data[rng.randrange(HEADER.size, len(data)) :]
            struct.pack_into("<Q", data, 64, len(data))
        outcomes[check_agreement(c_reader, resign(data))] += 1
    assert len(outcomes) >= 12, outcomes
    assert 0.05 < outcomes["OK"] / MUTANTS_A_FILE < 0.5, outcomes
