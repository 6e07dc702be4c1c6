"""transformers opens what `--to hf` writes, and computes what the original does."""

import base64
import io
import json

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_convert.convert import convert
from llama_convert.format import FormatError
from support.tiny_models import PROSE, VOCABULARY, save_tiny, tiny_llama

IDS = torch.arange(2, 14)[None]
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6}
META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def opened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_comes_back_with_its_tokenizer(tmp_path, tied):
    source = tiny_llama(tmp_path / "in", dtype=torch.bfloat16, tie_word_embeddings=tied)
    convert(source, tmp_path / "ours.bin")
    convert(tmp_path / "ours.bin", tmp_path / "out", to="hf")
    assert torch.equal(opened(tmp_path / "out")(IDS).logits, opened(source)(IDS).logits)
    before, after = (AutoTokenizer.from_pretrained(f) for f in (source, tmp_path / "out"))
    assert after.encode(PROSE) == before.encode(PROSE)
    assert (tmp_path / "out" / "config.json").read_bytes() == (source / "config.json").read_bytes()


@pytest.mark.parametrize("dtype, expected", [(None, torch.float32), ("f16", torch.float16)])
def test_a_quantised_model_opens_in_the_dtype_it_has(tmp_path, dtype, expected):
    settings = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 1, "n_head": 2}
    source = save_tiny(tmp_path / "in", "GPT2LMHeadModel", settings, dtype=torch.bfloat16)
    convert(source, tmp_path / "q8.bin", dtype="q8_0")
    convert(tmp_path / "q8.bin", tmp_path / "out", to="hf", dtype=dtype)
    model = opened(tmp_path / "out")
    assert model.dtype == expected
    weights = opened(source).to(expected).state_dict()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=1e-3)


def meta_release(folder, llama, vocabulary=None):
    weights = {}
    for name, tensor in opened(llama).state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.reshape(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64)
        for old, new in META_NAMES.items():
            name = name.replace(old, new)
        weights[name] = tensor
    folder.mkdir()
    torch.save(weights | {"rope.freqs": torch.ones(8)}, folder / "consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    if vocabulary:
        (folder / "tokenizer.model").write_bytes(vocabulary)
    return folder


def test_metas_release_computes_the_same(tmp_path, llama):
    summary = convert(meta_release(tmp_path / "in", llama), tmp_path / "out", to="hf")
    assert torch.equal(opened(tmp_path / "out")(IDS).logits, opened(llama)(IDS).logits)
    assert any("no tokenizer" in notice for notice in summary.notices)


def test_metas_release_needs_its_params(tmp_path, llama):
    (meta_release(tmp_path / "in", llama) / "params.json").unlink()
    with pytest.raises(FormatError, match=r"no params\.json"):
        convert(tmp_path / "in", tmp_path / "out", to="hf")


def test_llama_2s_tokenizer(tmp_path, llama):
    stream = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE]),
        model_writer=stream,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    convert(meta_release(tmp_path / "in", llama, stream.getvalue()), tmp_path / "out", to="hf")
    reference = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    text = f"{PROSE} Größe!"
    found = AutoTokenizer.from_pretrained(tmp_path / "out").encode(text)
    assert found == reference.encode(text, add_bos=True)


def test_llama_3s_tokenizer(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the", b"12", b"34", b"123"]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    llama = tiny_llama(tmp_path / "llama", vocab_size=len(tokens) + 256)
    convert(meta_release(tmp_path / "in", llama, b"".join(lines)), tmp_path / "out", to="hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer.encode("he then 1234é<|eot_id|>")
    pieces = [b"he", b" the", b"n", b" ", b"123", b"4", b"\xc3", b"\xa9"]
    assert ids == [len(tokens), *map(tokens.index, pieces), len(tokens) + 9]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "he then 1234é"
