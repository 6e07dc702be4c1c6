import functools

import pytest

from llama_convert.convert import convert
from support.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Give a function that converts a source, once for each choice of options."""

    @functools.cache
    def run(source, dtype=None, **options):
        path = tmp_path_factory.mktemp("converted") / "model.bin"
        convert(source, path, dtype=dtype, **options)
        return path

    return run
