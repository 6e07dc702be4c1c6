"""Every decoder family gives transformers' logits, under each naming of its tensors."""

import numpy as np
import pytest
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import load
from llama_convert.models.families import FAMILIES
from llama_convert.models.ops.mixture import Mixture
from llama_convert.runtime import Decoder
from support import oracle
from support.round_trips import edit_config
from support.running import outputs, pretrained
from support.tiny_models import DECODERS, GEMMA4_MIXTURE, VOCABULARY, WRAPPED_ROWS, tiny_family

TOLERANCE = 0.005  # of the logits' norm; the f16 cache takes about a fifth of it
ORIGINAL = {"original_max_position_embeddings": 32}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 8).tolist(),
    "long_factor": np.linspace(2, 9, 8).tolist(),
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SETTINGS = {
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "yarn": ("qwen2", rope("yarn", factor=8.0, **ORIGINAL)),
    "part of a head turns": ("phi3", {"partial_rotary_factor": 0.5}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "one key head": ("llama", {"num_key_value_heads": 1}),
    "odd widths": ("llama", {"hidden_size": 60, "head_dim": 10, "intermediate_size": 77}),
    "window": ("mistral", {"sliding_window": 5}),
    "window in later layers": ("qwen3", QWEN_WINDOW),
    "experts not renormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "dense layers by number": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "dense layers by step": ("qwen2_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 3}),
    "convolutions with biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 5}),
    "a convolution last": ("lfm2", {"full_attn_idxs": [0], "block_auto_adjust_ff_dim": False}),
    "as many value heads as key heads": ("qwen3_5_text", {"linear_num_value_heads": 2}),
    "keys and values of other widths": (
        "qwen3_next",
        {"linear_key_head_dim": 24, "linear_value_head_dim": 40},
    ),
    "gemma 4 as a mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "one matrix for queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "latent attention with yarn": (
        "deepseek_v3",
        rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.7, **ORIGINAL),
    ),
    "sigmoids not renormalised": ("lfm2_moe", {"norm_topk_prob": False, "use_expert_bias": False}),
    "no gate or sandwich": ("lfm3", {"use_attention_gate": False, "use_sandwich_norm": False}),
    "hybrid with rope and no experts": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "latent experts": ("nemotron_h", {"moe_latent_size": 32, "hybrid_override_pattern": "ME*-"}),
    "rope only where it slides": (
        "exaone4",
        {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "stacked experts": ("mixtral", {"fused": True}),
}


def tokens(count):
    return np.random.default_rng(0).integers(2, VOCABULARY, count).tolist()


def expected(folder, ids):
    model = pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return outputs(model, torch.tensor([ids]))[0].numpy()


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def converted(source, **options):
    convert(source, source.with_suffix(".bin"), **options)
    return source.with_suffix(".bin")


def logits(path, ids):
    """Read a prompt, and then the last tokens one at a time."""
    context = Decoder(path).context()
    return np.vstack(
        [context.feed(ids[:-3], all_logits=True), *(context.feed([id_]) for id_ in ids[-3:])]
    )


@pytest.fixture(scope="module", params=DECODERS)
def family(request, tmp_path_factory):
    """Return a model's folder, some tokens, and transformers' logits for them."""
    folder = tiny_family(tmp_path_factory.mktemp("family") / "model", request.param)
    return folder, tokens(40), expected(folder, tokens(40))


def test_every_decoder_family_has_a_row():
    assert {*DECODERS, *WRAPPED_ROWS} == {
        name for name, family in FAMILIES.items() if family.causal and family.runs
    }


def test_with_hugging_faces_names(family):
    folder, ids, wanted = family
    assert error(logits(converted(folder), ids), wanted) < TOLERANCE


def test_with_ggufs_names(family, tmp_path):
    folder, ids, wanted = family
    convert(folder, tmp_path / "model.gguf", dtype="f32")
    path = converted(tmp_path / "model.gguf")
    assert "token_embd.weight" in load(path)
    assert error(logits(path, ids), wanted) < TOLERANCE


def test_quantised(family):
    folder, ids, wanted = family
    rows = zip(logits(converted(folder, dtype="q8_0"), ids), wanted, strict=True)
    # The median, because rounding may tip a router to another expert for a few tokens.
    assert TOLERANCE / 5 < np.median([error(*pair) for pair in rows]) < 0.15


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name, tmp_path):
    model_type, settings = SETTINGS[name]
    folder, ids = tiny_family(tmp_path / "model", model_type, **settings), tokens(70)
    assert error(logits(converted(folder), ids), expected(folder, ids)) < TOLERANCE


@pytest.mark.parametrize("window", [None, 100, 300])
def test_texts_of_several_pages(window, tmp_path):
    settings = {"sliding_window": window, "max_position_embeddings": 1024}
    folder, ids = tiny_family(tmp_path / "model", "mistral", **settings), tokens(700)
    found, wanted = logits(converted(folder), ids), expected(folder, ids)
    assert max(map(error, found, wanted)) < TOLERANCE


def test_long_rope_changes_frequencies_when_a_text_outgrows_the_original_context(tmp_path):
    folder = tiny_family(tmp_path / "model", "phi3", rope_parameters=LONG_ROPE, **ORIGINAL)
    context, ids = Decoder(converted(folder)).context(), tokens(34)
    for start, end in [(0, 31), (31, 32), (32, 33), (33, 34)]:
        assert error(context.feed(ids[start:end]), expected(folder, ids[:end])[-1]) < TOLERANCE


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}, "max_position_embeddings": 16}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}),
    ],
    ids=["yarn past the stated length", "dynamic rope", "mistral with layer types"],
)
def test_configs_that_were_edited_after_training(tmp_path, family, changes):
    edit_config(folder := tiny_family(tmp_path / "m", family), **changes)
    convert(folder, tmp_path / "a.bin")
    found = Decoder(tmp_path / "a.bin").context().feed(range(40), all_logits=True)
    assert oracle.relative_error(found, oracle.transformers_output(folder, list(range(40)))) < 0.005


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "q4_0"), ("mixtral", "q8_0"), ("gpt2", "q5_1")]
)
def test_a_gguf_file_runs_as_its_conversion_does(tmp_path, family, dtype):
    folder = tiny_family(tmp_path / "m", family)
    first, *_, last = convert(folder, tmp_path / "a.gguf", dtype=dtype, max_shard_size="30K").files
    convert(first, tmp_path / "a.bin")
    wanted = Decoder(tmp_path / "a.bin").context()
    wanted.feed(range(9))
    wanted.save(tmp_path / "state")
    with Decoder(first, expert_budget="1M" if family == "mixtral" else None) as decoder:
        assert (decoder.context(tmp_path / "state").feed([5]) == wanted.feed([5])).all()
    with open(last, "r+b") as part:  # only a later part changes
        part.seek(-100, 2)
        part.write(bytes(64))
    with pytest.raises(FormatError, match="another model"):
        Decoder(first).context(tmp_path / "state")


def test_the_same_bits_however_it_is_run(family, tmp_path, isa):
    """Each ISA is held to the first that ran, for every split, thread count and saved state."""
    folder, ids, _ = family
    path = folder.with_suffix(".q8")
    if not path.exists():
        convert(folder, path, dtype="q8_0")
        np.save(
            folder / "logits.npy", Decoder(path, threads=1).context().feed(ids, all_logits=True)
        )
    wanted, decoder = np.load(folder / "logits.npy"), Decoder(path, threads=3)
    context = decoder.context()
    assert (context.feed(ids[:9]) == wanted[8]).all()
    assert (context.feed(ids[9:10]) == wanted[9]).all()
    context.save(saved := bytearray(context.state_size()))
    assert (decoder.context(saved).feed(ids[10:], all_logits=True) == wanted[10:]).all()
    context.feed(ids[:5])
    context.rewind(7)
    assert (context.feed(ids[7:20]) == wanted[19]).all()


def test_experts_are_paged(family, tmp_path):
    folder, ids, _ = family
    convert(folder, tmp_path / "a.gguf", dtype="q8_0")
    for path in (converted(folder, dtype="q8_0"), tmp_path / "a.gguf"):
        whole = Decoder(path)
        if not whole._network.spec.ops(Mixture):
            with pytest.raises(FormatError, match="no experts"):
                Decoder(path, expert_budget="1M")
            return
        with Decoder(path, expert_budget="1M") as paged:
            assert (paged.context().feed(ids) == whole.context().feed(ids)).all()
