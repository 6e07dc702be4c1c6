"""Sentence vectors, beside transformers' hidden states pooled here by hand."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save as safetensors_bytes
from transformers import AutoTokenizer

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime import Decoder, Encoder, UnsupportedModelError
from support.reference import assert_same_bits
from support.running import outputs, pretrained, rewritten
from support.tiny_models import PROSE, tiny_family

TEXTS = ["The ferry left.", "a", PROSE, "Nobody on board knew"]
WIDTH = 64
POOLINGS = {
    "pooling_mode_cls_token": lambda rows: rows[0],
    "pooling_mode_max_tokens": lambda rows: rows.max(0),
    "pooling_mode_mean_tokens": lambda rows: rows.mean(0),
    "pooling_mode_mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "pooling_mode_weightedmean_tokens": lambda rows: np.average(rows, 0, range(1, len(rows) + 1)),
    "pooling_mode_lasttoken": lambda rows: rows[-1],
}
MEAN = "pooling_mode_mean_tokens"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_family(tmp_path_factory.mktemp("bert") / "model", "bert")
    convert(folder, folder.with_suffix(".bin"))
    return folder


@pytest.fixture(scope="module")
def hidden(folder):
    """Return a function from texts to each one's last hidden states."""
    model, tokenizer = pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def of(texts, length=None):
        return [outputs(model, torch.tensor([tokenizer.encode(t)[:length]]))[0] for t in texts]

    return lambda *arguments: [rows.numpy() for rows in of(*arguments)]


@pytest.fixture
def encoder_with(folder, tmp_path):
    """Return a function that adds sentence-transformers' files to the model, and opens it."""

    def make(poolings=(MEAN,), after=(), **files):
        kinds = ["Transformer", "Pooling", *after]
        files["modules.json"] = [
            {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""}
            for n, kind in enumerate(kinds)
        ]
        files["1_Pooling/config.json"] = {key: key in poolings for key in POOLINGS}
        assets = {
            name: content if isinstance(content, bytes) else json.dumps(content).encode()
            for name, content in files.items()
        }
        return Encoder(rewritten(folder.with_suffix(".bin"), tmp_path / "model.bin", assets=assets))

    return make


def assert_close(found, wanted):
    assert (found.dtype, found.shape) == (np.float32, np.shape(wanted))
    assert np.linalg.norm(found - wanted) < 0.002 * np.linalg.norm(wanted)


def means(texts):
    return np.array([rows.mean(0) for rows in texts])


def test_a_plain_bert_gives_the_mean(folder, hidden):
    assert_close(Encoder(folder.with_suffix(".bin")).embed(TEXTS), means(hidden(TEXTS)))


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLINGS), list(POOLINGS)[:3]], ids=str)
def test_poolings(encoder_with, hidden, modes):
    wanted = [np.hstack([POOLINGS[mode](rows) for mode in modes]) for rows in hidden(TEXTS)]
    assert_close(encoder_with(modes).embed(TEXTS), wanted)


def dense_files(weight, bias, **config):
    config |= {"in_features": WIDTH, "out_features": len(weight), "bias": True}
    weights = safetensors_bytes({"linear.weight": weight, "linear.bias": bias})
    return {"2_Dense/config.json": config, "2_Dense/model.safetensors": weights}


def test_a_dense_layer_then_normalising(encoder_with, hidden):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(0, 0.2, (24, WIDTH)).astype("f4"), rng.normal(size=24).astype("f4")
    files = dense_files(weight, bias, activation_function="torch.nn.modules.activation.Tanh")
    wanted = np.tanh(means(hidden(TEXTS)) @ weight.T + bias)
    found = encoder_with(after=["Dense", "Normalize"], **files).embed(TEXTS)
    assert_close(found, wanted / np.linalg.norm(wanted, axis=1, keepdims=True))


def test_the_length_limit_and_lower_case(encoder_with, hidden):
    stated = {"sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": True}}
    wanted = means(hidden([text.lower() for text in TEXTS], 9))
    assert_close(encoder_with(**stated).embed(TEXTS), wanted)


def test_a_text_beyond_the_models_positions_is_cut(encoder_with, hidden):
    assert_close(encoder_with().embed([PROSE * 9]), means(hidden([PROSE * 9], 256)))


def test_a_vector_does_not_depend_on_its_batch(folder, tmp_path):
    convert(folder, tmp_path / "model.bin", dtype="q8_0")
    encoder, texts = Encoder(tmp_path / "model.bin"), TEXTS * 5
    alone = np.vstack([Encoder(tmp_path / "model.bin", threads=1).embed([t]) for t in TEXTS])
    assert_same_bits(encoder.embed(iter(texts)), np.tile(alone, (5, 1)))
    assert encoder.embed([]).shape == (0, WIDTH)


def test_what_is_refused(encoder_with, folder, llama):
    with pytest.raises(TypeError, match="list of texts"):
        encoder_with().embed("one text")
    with pytest.raises(TypeError, match="must be a str"):
        encoder_with().embed([None])
    with pytest.raises(UnsupportedModelError, match="module 'LSTM'"):
        encoder_with(after=["LSTM"])
    with pytest.raises(FormatError, match="dense layer lacks"):
        encoder_with(after=["Dense"])
    with pytest.raises(FormatError, match="not a dense layer from 64"):
        encoder_with(after=["Dense"], **dense_files(np.ones((4, 8), "f4"), np.ones(4, "f4")))
    with pytest.raises(UnsupportedModelError, match="use Encoder"):
        Decoder(folder.with_suffix(".bin"))
    with pytest.raises(UnsupportedModelError, match="use Decoder"):
        Encoder(llama)
