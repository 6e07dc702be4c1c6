import base64
import io
import json

import pytest
import sentencepiece
import tiktoken
import torch

from llama_convert.format import FormatError, save
from llama_convert.loader.torch import load_model, load_tokenizer
from llama_convert.models import meta as meta_llama
from support.running import outputs, pretrained, relative_error
from support.tiny_models import PROSE, tiny_llama

PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6}
_RENAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One model as Hugging Face and as Meta save it."""
    folder, meta = tiny_llama(tmp_path_factory.mktemp("hf")), tmp_path_factory.mktemp("meta")
    weights = {"rope.freqs": torch.ones(8)}
    for name, weight in pretrained(folder).state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            halves = weight.view(-1, 16, 64).chunk(2, dim=1)
            weight = torch.stack(halves, dim=2).reshape(weight.shape)
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
        weights[name] = weight
    torch.save(weights, meta / "consolidated.00.pth")
    (meta / "params.json").write_text(json.dumps(PARAMS | {"max_seq_len": 256}))
    return folder, meta


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", [None, "q8_0"])
def test_metas_checkpoint_runs_as_its_twin(twins, converted, dtype):
    wanted, found = (load_model(converted(folder, dtype)) for folder in twins)
    assert relative_error(outputs(found), outputs(wanted)) < 1e-6
    theirs = wanted.state_dict()
    assert all(torch.equal(weight, theirs[name]) for name, weight in found.state_dict().items())


def translate(width, layers, vocabulary, **params):
    shapes = {f"layers.{layer}.attention.wq.weight": (width, width) for layer in range(layers)}
    shapes |= {
        "tok_embeddings.weight": (vocabulary, width),
        "layers.0.attention.wk.weight": (width // 32 * params.get("n_kv_heads", 32), width),
        "layers.0.feed_forward.w1.weight": (4 * width, width),
    }
    basics = {"dim": width, "n_layers": layers, "n_heads": 32, "norm_eps": 1e-5}
    return meta_llama.hugging_face_config(basics | params, shapes, "model")


_SCALED = {"rope_theta": 5e5, "use_scaled_rope": True, "n_kv_heads": 8}


@pytest.mark.parametrize(
    ("shape", "params", "context", "factor", "notice"),
    [
        ((4096, 32, 32000), {}, 2048, None, "context length"),
        ((4096, 32, 32000), {"max_seq_len": 4096}, 4096, None, None),
        ((4096, 32, 32016), {"rope_theta": 1e6}, 16384, None, None),
        ((4096, 32, 128256), {"rope_theta": 5e5}, 8192, None, None),
        ((4096, 32, 128256), _SCALED, 131072, 8, None),
        ((2048, 16, 128256), _SCALED, 131072, 32, None),
        ((1024, 4, 128256), _SCALED, 131072, 8, "rope_scaling_factor"),
        ((1024, 4, 128256), _SCALED | {"rope_scaling_factor": 4}, 131072, 4, None),
        (
            (1024, 4, 32000),
            {"yarn": {"factor": 16, "original_max_position_embeddings": 64}},
            1024,
            16,
            None,
        ),
    ],
)
def test_releases_are_recognised_and_guesses_are_told(shape, params, context, factor, notice):
    config, notices = translate(*shape, **params)
    assert config["max_position_embeddings"] == context
    assert (config["rope_scaling"] or {}).get("factor") == factor
    assert [notice in text for text in notices] == ([True] if notice else [])


@pytest.mark.parametrize("params", [{"dim": 8}, {"n_layers": 3}, {"n_heads": 5}, {"norm_eps": "a"}])
def test_params_that_do_not_fit_are_named(params):
    with pytest.raises(FormatError, match=f"'{next(iter(params))}'"):
        translate(64, 2, 320, **params)


def tokenizer_from(content, tmp_path):
    save({}, tmp_path / "x.bin", assets={"tokenizer.model": content, "params.json": b"{}"})
    return load_tokenizer(tmp_path / "x.bin")


def test_llama_2s_tokenizer(tmp_path):
    stream = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE]),
        model_writer=stream,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    text = PROSE + " Zoë"
    assert tokenizer_from(stream.getvalue(), tmp_path).encode(text) == [1, *oracle.encode(text)]


def test_llama_3s_tokenizer(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"er", b"or"]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    content = b"".join(b"%s %d\n" % (base64.b64encode(p), rank) for p, rank in ranks.items())
    oracle = tiktoken.Encoding("", pat_str=r" ?\p{L}+|.", mergeable_ranks=ranks, special_tokens={})
    found = tokenizer_from(content, tmp_path).encode(PROSE + "<|eot_id|>")
    assert found == [len(ranks), *oracle.encode(PROSE), len(ranks) + 9]


def test_a_parameter_that_nothing_reads_is_refused():
    with pytest.raises(FormatError, match="'use_qk_norm' in params"):
        translate(1024, 4, 32000, use_qk_norm=True)
