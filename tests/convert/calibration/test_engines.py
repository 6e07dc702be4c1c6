"""--engine torch, beside the runtime and on models that only transformers runs."""

from dataclasses import replace

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.calibration.collection import collect
from llama_convert.convert.calibration.layerwise import OnRuntime
from llama_convert.convert.calibration.on_torch import OnTorch
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.convert.sources import open_source
from llama_convert.convert.steps.translating import translated
from llama_convert.models.moves import Interleave
from llama_convert.models.naming import gguf_naming
from llama_convert.models.ops.attention import Attention
from llama_convert.models.roles import Role
from support.calibrating import kl
from support.tiny_models import DECODERS, SHAPE, save_tiny, tiny_family

WINDOWS = list(np.random.default_rng(0).integers(8, 250, (4, 128)))
_NO_KEY_HEADS = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
# Families without a record here: class, and settings.
STRANGERS = {
    "parallel branches": ("GPTNeoXForCausalLM", _NO_KEY_HEADS),
    "layers that return tuples": (
        "BloomForCausalLM",
        {"vocab_size": 320, "initializer_range": 0.1},
    ),
    "a hybrid mixture": (
        "JambaForCausalLM",
        SHAPE | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    ),
}


def in_ggufs_arrangement(folder):
    source = open_source(str(folder))
    return translated(source, gguf_naming(source.binding.spec.family))


def assert_engines_agree(source, folder):
    """Compare every matrix's Hessian, and the logits."""
    pipeline, found = Pipeline([source], folder / "out"), []
    for model in (OnRuntime(source, pipeline), OnTorch(source, pipeline, "cpu")):
        vars(model)["quick_tensors"] = source.tensors  # or the runtime would round its inputs
        with model.working():
            stream, hessians = model.embed(source.tensors, WINDOWS), {}
            for stage, names in enumerate(model.matrices):
                for turn in collect(model, stage, stream, names, folder):
                    hessians |= {(n, e): s.moments for shared, e, s in turn for n in shared}
            found.append((hessians, model.head(source.tensors).logits(stream.rows[:16])))
    (expected, expected_logits), (hessians, logits) = found
    np.testing.assert_allclose(logits, expected_logits, atol=0.02 * expected_logits.std())
    assert hessians.keys() == expected.keys()
    assert sum(moments is not None for moments in expected.values()) > len(expected) / 2
    for key, moments in expected.items():
        assert (moments is None) == (hessians[key] is None), key
        for ours, theirs in zip(moments or (), hessians[key] or (), strict=True):
            assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(ours), key


@pytest.mark.parametrize("family", DECODERS)
def test_the_engines_collect_the_same_statistics(tmp_path, family):
    assert_engines_agree(in_ggufs_arrangement(tiny_family(tmp_path / "model", family)), tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_they_do_under_a_checkpoints_own_names_too(tmp_path, family):
    assert_engines_agree(open_source(str(tiny_family(tmp_path / "model", family))), tmp_path)


def test_columns_that_the_target_reorders_are_followed(llama, tmp_path, monkeypatch):
    """Here GGUF keeps each head's values in another order, and so the output's columns."""
    usual, mixed = Attention.tensors, Interleave((4, 12), 4)

    def tensors(self, width):
        found = usual(self, width)
        for role, axis in ((Role.VALUE, -2), (Role.ATTENTION_OUTPUT, -1)):
            found[role] = found[role]._replace(other_order=replace(mixed, axis=axis))
        return found

    monkeypatch.setattr(Attention, "tensors", tensors)
    assert_engines_agree(in_ggufs_arrangement(llama), tmp_path)


def test_torch_gives_as_close_a_file_as_the_runtime(wide, text, tmp_path):
    options = {"size": "600K", "calibrate": text}
    runtime = convert(wide, tmp_path / "runtime.gguf", **options).quality
    found = convert(wide, tmp_path / "torch.gguf", **options, engine="torch", device="cpu").quality
    assert found.kl_divergence == pytest.approx(runtime.kl_divergence, rel=0.25)


@pytest.mark.parametrize("kind", [*STRANGERS, "an activation that the runtime lacks"])
def test_a_model_that_the_runtime_lacks_is_sent_to_torch(refused, text, tmp_path, kind):
    folder = save_tiny(tmp_path / "model", *STRANGERS[kind]) if kind in STRANGERS else refused
    with pytest.raises(ValueError, match="add --engine torch"):
        convert(folder, tmp_path / "out.bin", dtype="q4_0", calibrate=text)
    convert(folder, tmp_path / "plain.bin", dtype="q4_0")
    convert(folder, tmp_path / "out.bin", dtype="q4_0", calibrate=text, engine="torch")
    assert kl(folder, tmp_path / "out.bin") < 0.85 * kl(folder, tmp_path / "plain.bin")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "torch", "device": "abacus"}, "cannot use the device 'abacus'.*--device cpu"),
        ({"engine": "torch", "device": "cuda:99"}, "cannot use the device 'cuda:99'"),
        ({"engine": "torch", "device": "meta"}, "cannot use the device 'meta'"),
        ({"device": "cuda"}, "add --engine torch"),
        ({"engine": "jax"}, "use runtime or torch"),
        ({"engine": "torch", "calibrate": None}, "--engine is only for running"),
        ({"work_dir": "work", "calibrate": None}, "--work-dir is only for running"),
    ],
)
def test_bad_engines_and_devices_are_refused(llama, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(llama, tmp_path / "out.bin", **{"dtype": "q4_0", "calibrate": "builtin"} | options)
    assert not list(tmp_path.iterdir())


def test_torch_refuses_an_encoder_and_writes_no_text(refused, tmp_path):
    options = {"dtype": "q4_0", "calibrate": "self", "engine": "torch"}
    with pytest.raises(ValueError, match="does not predict text"):
        convert(tiny_family(tmp_path / "bert", "bert"), tmp_path / "out.bin", **options)
    with pytest.raises(ValueError, match="use --calibrate builtin"):
        convert(refused, tmp_path / "out.bin", **options)
