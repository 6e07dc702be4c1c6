"""Calibrating embedders and rerankers, which are judged by their vectors."""

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.runtime import Encoder, Reranker
from support.sentence_models import PAIR_TEMPLATE, tiny_cross_encoder, tiny_embedder, tiny_encoder
from support.tiny_models import PROSE

pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WORDS = PROSE.lower().replace(".", "").split()
MODELS = {
    "roberta": lambda folder: tiny_embedder(folder, "roberta", "cls"),
    "gemma3_text": lambda folder: tiny_embedder(folder, "gemma3_text", dense=(96, 64)),
    "bert reranker": lambda folder: tiny_cross_encoder(folder, "bert"),
    "qwen3 reranker": lambda f: tiny_encoder(f, "qwen3", "ForCausalLM", template=PAIR_TEMPLATE),
}


def sentences(count, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, 9))) + "." for _ in range(count)]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(sentences(400, 0)))
    return path


def outputs(path, ranks):
    texts = sentences(100, 1)
    return Reranker(path).score("the ferry left", texts) if ranks else Encoder(path).embed(texts)


@pytest.mark.parametrize("name", MODELS)
def test_calibration_comes_closer_and_says_how_close(tmp_path, text, name):
    folder, ranks = MODELS[name](tmp_path / "m"), "reranker" in name
    paths = [tmp_path / f"{stem}.gguf" for stem in ("exact", "plain", "calibrated")]
    convert(folder, paths[0])
    convert(folder, paths[1], dtype="q4_0")
    quality = convert(folder, paths[2], dtype="q4_0", calibrate=text).quality
    exact, plain, calibrated = (outputs(path, ranks) for path in paths)
    # A random model's outputs are much alike, so an error that they all share is one random draw.
    assert np.std(calibrated - exact, 0).mean() < 0.9 * np.std(plain - exact, 0).mean()
    if ranks:
        assert 1 / 3 < quality.score_error / np.abs(calibrated - exact).mean() < 3
    else:
        assert 1 / 3 < (1 - quality.cosine) / (1 - np.sum(calibrated * exact, 1).mean()) < 3


def test_a_size_is_reached_on_the_built_in_text(tmp_path, cli):
    folder = tiny_embedder(tmp_path / "m", "bert")
    size = convert(folder, tmp_path / "q8_0.bin", dtype="q8_0").size - 15_000
    result = cli(folder, tmp_path / "m.bin", "--size", size)
    assert "cosine to the original's vectors 0.9" in result.output
    assert (tmp_path / "m.bin").stat().st_size <= size
    with pytest.raises(ValueError, match="--refine is for models that predict text"):
        convert(folder, tmp_path / "other.bin", dtype="q4_0", calibrate="builtin", refine=True)
