import pytest

from llama_convert.loader import ExpertCache
from support.expert_files import Disk, write_experts


@pytest.fixture
def path(tmp_path):
    return write_experts(tmp_path / "moe.bin")


@pytest.fixture
def cache(path):
    with ExpertCache(path, slots=3) as cache:
        yield cache


@pytest.fixture
def disk(path, cache, monkeypatch):
    disk = Disk(path, monkeypatch)
    yield disk
    disk.resume.set()
