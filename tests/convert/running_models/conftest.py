import pytest

from support.running_fixtures import converted, llama, one_thread  # noqa: F401
from support.tiny_models import tiny_llama


@pytest.fixture(scope="session")
def refused(tmp_path_factory):
    """A model that only transformers runs."""
    return tiny_llama(tmp_path_factory.mktemp("refused"), hidden_act="mish")


@pytest.fixture(params=["llama", "refused"])
def folder(request):
    return request.getfixturevalue(request.param)
