import pytest

from support.random_models import random_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama") / "llama.bin")
