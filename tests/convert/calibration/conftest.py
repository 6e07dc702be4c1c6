import pytest

from llama_convert.convert.calibration import texts
from support.calibrating import CALIBRATION_TEXT
from support.tiny_models import tiny_family, tiny_llama


@pytest.fixture(autouse=True)
def short_own_text(monkeypatch):
    """Tiny models need few tokens."""
    monkeypatch.setattr(texts, "OWN_TOKENS", 1024)
    documents = texts.builtin_documents()
    some = documents[::12] + [document for document in documents if document.get("held_out")][:2]
    monkeypatch.setattr(texts, "builtin_documents", lambda: some)


@pytest.fixture(autouse=True)
def narrow_sections(monkeypatch):
    """So that the inner activations of `wide` are cut in two, as a large model's are."""
    monkeypatch.setattr("llama_convert.convert.calibration.hessians._WIDEST_SECTION", 512)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Its rows take every type, and some of its matrices take several jobs."""
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1}
    return tiny_llama(tmp_path_factory.mktemp("wide"), initializer_range=0.04, **shape)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return tiny_family(tmp_path_factory.mktemp("mixture"), "mixtral")


@pytest.fixture(scope="session")
def refused(tmp_path_factory):
    """A model that the runtime does not run."""
    return tiny_llama(tmp_path_factory.mktemp("refused"), hidden_act="mish")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "essay.txt"
    path.write_text(CALIBRATION_TEXT, encoding="utf-8")
    return path
