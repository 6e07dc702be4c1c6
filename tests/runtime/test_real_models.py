"""Trained models in q8_0, beside their originals in transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from llama_convert.convert import convert
from llama_convert.runtime import Decoder, Encoder
from support.prose import ESSAY
from support.running import outputs, pretrained

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def smollm2(hub_model, tmp_path_factory):
    folder, path = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path_factory.mktemp("smol")
    convert(folder, path / "model.bin", dtype="q8_0", layout="native")
    return folder, Decoder(path / "model.bin")


def test_smollm2_loses_little(smollm2):
    folder, decoder = smollm2
    ids = decoder.tokenize(ESSAY * 2)[:1024]
    found = torch.from_numpy(decoder.context().feed(ids, all_logits=True)).log_softmax(-1)
    wanted = outputs(pretrained(folder, dtype=torch.float32), torch.tensor([ids]))[0]
    divergence = torch.kl_div(found, wanted.log_softmax(-1), log_target=True).sum() / 1024
    assert 0 < divergence <= 0.006


def test_smollm2_answers_and_stops(smollm2):
    context = smollm2[1].context()
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in "".join(context.generate(chat))
    assert smollm2[1].detokenize(context.tokens[-1:]) == "<|im_end|>"


def test_minilm_loses_little(hub_model, tmp_path):
    folder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    convert(folder, tmp_path / "model.bin", dtype="q8_0")
    texts = [*ESSAY.split(". ")[:12], ESSAY, ""]
    model, tokenizer = pretrained(folder), AutoTokenizer.from_pretrained(folder)

    vectors = Encoder(tmp_path / "model.bin").embed(texts)

    for text, vector in zip(texts, vectors, strict=True):
        ids = tokenizer.encode(text, truncation=True, max_length=256)
        mean = outputs(model, torch.tensor([ids]))[0].mean(0).numpy()
        assert vector @ mean / np.linalg.norm(mean) >= 0.998
        assert np.linalg.norm(vector) == pytest.approx(1)
