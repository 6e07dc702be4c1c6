"""Tensors that a narrower type would damage far more than it does the rest."""

import ml_dtypes
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import save
from llama_convert.loader import load


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def types(tmp_path, tensors, **options):
    save(tensors, tmp_path / "in.bin")
    summary = convert(tmp_path / "in.bin", tmp_path / "out.bin", **options)
    return {name: dtype for name, (dtype, _) in summary.tensors.items()}


def with_final_norm(peak, wrapper=""):
    gains = np.ones(256, np.float32)
    gains[7] = peak
    tensors = {"wte.weight": normal(40, 256), "h.0.up.weight": normal(8, 256)}
    tensors |= {"ln_f.weight": gains, "ln_f.bias": normal(256)}
    return {wrapper + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("wrapper", ["", "module._orig_mod."])
@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("peak", "head"), [(14, "f16"), (3, "q8_0")])
def test_a_head_behind_outlying_gains_stays_in_floats(tmp_path, wrapper, dtype, peak, head):
    chosen = types(tmp_path, with_final_norm(peak, wrapper), dtype=dtype)
    assert (chosen[wrapper + "wte.weight"], chosen[wrapper + "h.0.up.weight"]) == (head, dtype)


def test_the_gains_are_read_from_a_compressed_file_too(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", **with_final_norm(14))
    summary = convert(tmp_path / "in.npz", tmp_path / "out.bin", dtype="q8_0")
    assert summary.tensors["wte.weight"][0] == "f16"


def test_a_mix_spares_the_head_too(tmp_path):
    assert types(tmp_path, with_final_norm(14), dtype="q4_k_m")["wte.weight"] == "f16"


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_cast_keeps_what_routes_tokens_in_f32(tmp_path, dtype):
    kept = {
        "model.layers.0.mlp.gate.e_score_correction_bias": 7 + normal(8) / 100,
        "model.layers.0.mlp.gate.weight": normal(8, 64),
    }
    chosen = types(tmp_path, kept | {"model.norm.weight": normal(64)}, dtype=dtype)
    assert chosen == dict.fromkeys(kept, "f32") | {"model.norm.weight": dtype}
    model = load(tmp_path / "out.bin")
    assert all(np.array_equal(model[name], kept[name]) for name in kept)


@pytest.mark.parametrize(("others", "router"), [(np.float32, "f16"), (ml_dtypes.bfloat16, "f32")])
def test_a_router_stays_f32_if_its_makers_kept_it_so(tmp_path, others, router):
    tensors = {"mlp.gate.weight": normal(8, 64), "mlp.up.weight": normal(9, 64).astype(others)}
    assert types(tmp_path, tensors, dtype="f16")["mlp.gate.weight"] == router
