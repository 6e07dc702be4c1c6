import pytest

from llama_convert.loader import load
from support.packed_files import stored, write_model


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
