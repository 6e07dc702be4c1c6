"""Fixtures for the tests that run converted models. A conftest imports them."""

import functools

import pytest
import torch

from llama_convert.convert import convert
from support.tiny_models import tiny_llama


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads spin, which is very slow while other tests want the same cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Return a function that converts a source, once for each choice of options."""

    @functools.cache
    def run(source, dtype=None, name="model.bin", **options):
        path = tmp_path_factory.mktemp("converted") / name
        convert(source, path, dtype=dtype, **options)
        return path

    return run
