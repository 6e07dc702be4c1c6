import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from llama_convert.convert import convert
from llama_convert.convert.arrays.lazy import Constant
from llama_convert.convert.arrays.views import Interleaved
from llama_convert.format import FormatError, save
from llama_convert.models.moves import Interleave
from support import gguf_llamas as tiny
from support.gguf_bytes import U32, gguf_bytes, imported, plain, written


def export(source, **options):
    path = source.with_name("out.gguf")
    summary = convert(source, path, force=True, **options)
    assert summary.size == path.stat().st_size
    return *tiny.read_gguf(path), " ".join(summary.notices)


def assert_holds(tensors, weights):
    found = {name: tiny.values(tensor) for name, tensor in tensors.items()}
    np.testing.assert_equal(found, tiny.gguf_weights(weights))


@given(st.integers(0, 72), st.integers(0, 72))
def test_any_range_of_reordered_rows(start, stop):
    start, stop = sorted([start, stop])
    meta = np.arange(72, dtype=np.float32).reshape(24, 3)
    hugging_face = meta.reshape(3, 8, 3)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(24, 3)
    move = Interleave((4, 4), 4)
    for each, old, new in [(move.inverse(), meta, hugging_face), (move, hugging_face, meta)]:
        found = Interleaved(Constant.of(old), each).read_flat(start, stop, None)
        assert found.tolist() == new.ravel()[start:stop].tolist()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_matrices_equal_the_packages_and_vectors_stay_exact(tmp_path, dtype):
    weights = tiny.meta_weights(head_width=32, biases=True)
    folder = tiny.hugging_face_folder(
        tmp_path / "m", tiny.hugging_face_weights(weights), head_dim=32
    )
    fields, tensors, _ = export(folder, dtype=dtype)
    assert tensors.keys() == tiny.gguf_weights(weights).keys()
    for name, array in tiny.gguf_weights(weights).items():
        kind = Type.F32 if array.ndim == 1 else Type[dtype.upper()]
        kind = Type.Q8_0 if (name, kind) == ("output.weight", Type.Q4_0) else kind
        assert tensors[name].tensor_type == kind
        assert tensors[name].data.tobytes() == gguf.quants.quantize(array, kind).tobytes()
    assert gguf.LlamaFileType(fields["general.file_type"]).name.endswith(dtype.upper())
    assert (fields["llama.attention.head_count_kv"], fields["llama.block_count"]) == (2, 2)
    assert fields["llama.attention.key_length"] == fields["llama.rope.dimension_count"] == 32


def test_our_own_file_exports_as_its_folder_does(tmp_path):
    folder = tiny.hugging_face_folder(tmp_path / "m")
    convert(folder, tmp_path / "direct.gguf", dtype="q8_0")
    convert(folder, tmp_path / "m.bin", dtype="q8_0", layout="avx2")
    convert(tmp_path / "m.bin", tmp_path / "later.gguf")
    assert (tmp_path / "later.gguf").read_bytes() == (tmp_path / "direct.gguf").read_bytes()


def test_meta_rows_keep_their_order(tmp_path):
    weights = tiny.meta_weights()
    folder = tiny.meta_folder(tmp_path / "m", weights, tiny.sentencepiece_model(), rope_theta=5e4)
    fields, tensors, notices = export(folder)
    assert_holds(tensors, weights)
    assert fields["llama.rope.freq_base"] == 5e4
    assert "context length" in notices


def test_a_legacy_file_exports_with_its_own_vocabulary(tmp_path):
    expected, _, _ = export(tiny.hugging_face_folder(tmp_path / "m"))
    fields, tensors, notices = export(tiny.legacy_file(tmp_path / "old.bin"))
    assert_holds(tensors, tiny.meta_weights())
    labels = {key: fields[key] for key in ("general.name", "llama_convert.provenance")}
    assert fields == expected | labels | {"llama.context_length": 2048}
    assert "epsilon" in notices
    tiny.write_files(tmp_path, {"params.json": tiny.PARAMS | {"norm_eps": 0.25}})
    assert export(tmp_path / "old.bin")[0]["llama.attention.layer_norm_rms_epsilon"] == 0.25


def test_an_unversioned_file_needs_the_tokenizer_beside_it(tmp_path):
    old = tiny.legacy_file(tmp_path / "old.bin", "ggml", None)
    with pytest.raises(FormatError, match="lack the scores"):
        export(old)
    written(tmp_path / "tokenizer.model", tiny.sentencepiece_model())
    assert min(export(old)[0]["tokenizer.ggml.scores"]) < 0


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_head_is_omitted(tmp_path, absent):
    weights = tiny.hugging_face_weights(tiny.meta_weights())
    del weights[absent]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    _, tensors, _ = export(
        tiny.hugging_face_folder(tmp_path / "m", weights, tie_word_embeddings=True)
    )
    assert tensors.keys() == tiny.gguf_weights(tiny.meta_weights()).keys() - {"output.weight"}


@pytest.mark.filterwarnings("ignore:.*Marian")
def test_intgemm_is_dequantised_with_a_notice(tmp_path):
    convert(tiny.hugging_face_folder(tmp_path / "m"), tmp_path / "m.bin", dtype="intgemm8")
    _, tensors, notices = export(tmp_path / "m.bin")
    assert "dequantised" in notices
    for name, array in tiny.gguf_weights(tiny.meta_weights()).items():
        np.testing.assert_allclose(tensors[name].data, array, atol=np.abs(array).max() / 250)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_equals_that_of_transformers(tmp_path, key):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    theta = {"rope_theta": 5e5}
    rope = (
        {key: tiny.LLAMA3_ROPE} | theta
        if key == "rope_scaling"
        else {key: tiny.LLAMA3_ROPE | theta}
    )
    folder = tiny.hugging_face_folder(tmp_path / "m", **rope)
    fields, tensors, _ = export(folder)
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig.from_pretrained(folder))
    unscaled = fields["llama.rope.freq_base"] ** -(np.arange(8) / 8)
    np.testing.assert_allclose(unscaled / tensors["rope_freqs.weight"].data, expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_other_scaling_becomes_keys(tmp_path, kind):
    scaling = {"type": kind, "factor": 4, "original_max_position_embeddings": 64}
    fields, _, _ = export(tiny.hugging_face_folder(tmp_path / "m", rope_scaling=scaling))
    assert (fields["llama.rope.scaling.type"], fields["llama.rope.scaling.factor"]) == (kind, 4)
    original = fields.get("llama.rope.scaling.original_context_length")
    assert original == (64 if kind == "yarn" else None)


@pytest.mark.parametrize(("window", "context"), [(128, 128), (None, 256)])
def test_a_sliding_window_bounds_the_context(tmp_path, window, context):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    folder = tiny.hugging_face_folder(tmp_path / "m", sliding_window=window, **mistral)
    fields, _, notices = export(folder)
    assert fields["llama.context_length"] == context
    assert ("sliding window" in notices) == bool(window)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "falcon"},
            "architecture is falcon.*nearest is .*: llama, .*mistral, mixtral, .*bert",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "alpha": 1000}}, "'dynamic'"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"sliding_window": 4}}}, "per_layer_config"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_scaling": 3}, "config.json needs an object as 'rope_scaling'"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' has shape \(32, 64\), not \(64, 64\)"),
        ({"num_attention_heads": "4"}, "positive number as 'num_attention_heads'"),
        ({"max_position_embeddings": 2**40}, "llama.context_length"),
        ({"num_hidden_layers": 1}, r"9 extra \('model.layers.1\."),
        ({"num_hidden_layers": 3}, r"9 missing \('model.layers.2\."),
        ({"num_hidden_layers": 10**12}, "at most 4096 as 'num_hidden_layers'"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, config, message):
    folder = tiny.hugging_face_folder(tmp_path / "m", **config)
    with pytest.raises(FormatError, match=message):
        export(folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("lm_head.weight", None, r"1 missing \('lm_head.weight'"),
        ("lm_head.bias", np.ones(tiny.TOKENS, "f4"), r"1 extra \('lm_head.bias'"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(16, "f4"), "q_norm"),
        ("model.norm.weight", np.ones(tiny.WIDTH, "i4"), "not floating point"),
    ],
)
def test_tensors_that_do_not_belong_are_refused(tmp_path, name, array, message):
    weights = tiny.hugging_face_weights(tiny.meta_weights()) | {name: array}
    weights = {name: array for name, array in weights.items() if array is not None}
    with pytest.raises(FormatError, match=message):
        export(tiny.hugging_face_folder(tmp_path / "m", weights))


def test_bare_weights_are_refused(tmp_path):
    save(tiny.meta_weights(), tmp_path / "m.bin")
    with pytest.raises(FormatError, match=r"without config\.json or params\.json"):
        export(tmp_path / "m.bin")


@pytest.mark.parametrize(("dtype", "file_type"), [("f16", 1), ("q8_0", 7)])
def test_retyping_a_gguf_updates_its_file_type_and_spares_what_must_be_f32(
    tmp_path, dtype, file_type
):
    matrix = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    spared = {"a_norm.weight": matrix[0], "ssm_a": matrix, "position_embd.weight": matrix}
    tensors = [plain(*item) for item in (spared | {"ssm_in.weight": matrix}).items()]
    content = gguf_bytes(tensors, [("general.file_type", U32, 0), ("mamba.x", 2, 5)])
    fields, tensors, _ = export(written(tmp_path / "in", content), dtype=dtype)
    assert (fields["general.file_type"], fields["mamba.x"]) == (file_type, 5)
    assert tensors.pop("ssm_in.weight").tensor_type.name == dtype.upper()
    np.testing.assert_equal({name: tensor.data for name, tensor in tensors.items()}, spared)


def test_edited_metadata_is_written_with_its_type_or_refused(tmp_path):
    content = gguf_bytes([plain("w", np.ones(2, "f4"))], [("k", 0, 5)])
    with imported(written(tmp_path / "in", content)) as model:
        for name, value in [("fits", 6), ("overflows", 256)]:
            save(model, tmp_path / name, metadata={"k": value, "mine": 1}, assets=model.assets)
    fields, _, notices = export(tmp_path / "fits")
    assert fields["k"] == 6
    assert notices.endswith("left out: mine")
    with pytest.raises(FormatError, match="u8 value of 'k'"):
        export(tmp_path / "overflows")


def test_export_imports_neither_torch_nor_transformers(tmp_path):
    script = (
        "import sys; from llama_convert.convert import convert; convert(*sys.argv[1:]);"
        "sys.exit(bool({'torch', 'transformers', 'tokenizers'} & set(sys.modules)))"
    )
    arguments = [tiny.hugging_face_folder(tmp_path / "m"), tmp_path / "out.gguf"]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 0
