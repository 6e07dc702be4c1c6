import sys

import pytest

from llama_convert.loader import load
from llama_convert.native import system
from support.packed_files import stored, write_model


@pytest.fixture(autouse=True)
def one_volume(monkeypatch):
    """Under Wine, the handle that wrote and renamed a file names no volume, and later ones do."""
    if sys.platform == "win32":
        identity = system.identity
        monkeypatch.setattr(system, "identity", lambda fd: (0, *identity(fd)[1:]))


@pytest.fixture
def path(tmp_path):
    """A portable file with every kind of packed tensor."""
    return write_model(tmp_path / "model.bin")


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    """The bytes of that model's tensors in avx2, from a file that was written in that layout."""
    written = write_model(tmp_path_factory.mktemp("expected") / "avx2.bin", "avx2")
    with load(written, "avx2") as model:
        return stored(model)
