"""Memory stays constant, however large a tensor is and however it lies in its file."""

import subprocess
import sys

import pytest
import torch

from llama_convert.loader import load

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from Linux's /proc"),
]

MOST_BYTES = 150_000_000
# Unlike getrusage, VmHWM does not count the large process that this one was started from.
MEASURED = """
import re, sys
from llama_convert.convert import convert
convert(*sys.argv[1:], threads=4)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def numbered(rows, columns):
    return torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)


def check(source, output, expected):
    peak_kib = subprocess.check_output([sys.executable, "-c", MEASURED, source, output])
    assert int(peak_kib) * 1024 < MOST_BYTES
    with load(output, prefetch="none") as model:
        for name, tensor in expected.items():
            for top in range(0, len(tensor), 1024):
                assert (model[name][top : top + 1024] == tensor[top : top + 1024].numpy()).all()


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    for path in tmp_path.iterdir():
        path.unlink()


def test_checkpoint_over_4_gib(tmp_path):
    big = numbered(33_000, 16_400)
    assert big.nbytes > 2 << 30
    # A second storage over the same memory: the file is twice the size, but this process is not.
    tensors = {"big": big, "turned": torch.from_numpy(big.numpy()[1:]).T, "last": numbered(3, 5)}
    torch.save(tensors, tmp_path / "in.pth")
    assert (tmp_path / "in.pth").stat().st_size > 4 << 30
    check(tmp_path / "in.pth", tmp_path / "out.bin", tensors)


def test_column_shards(tmp_path):
    name, whole = "layers.0.feed_forward.w2.weight", numbered(8192, 28_672)
    for number, part in enumerate(whole.chunk(8, dim=1)):
        torch.save({name: part.clone()}, tmp_path / f"consolidated.{number:02}.pth")
    check(tmp_path, tmp_path / "out.bin", {name: whole})
