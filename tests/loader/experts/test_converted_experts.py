"""From each way of naming experts, through the converter, into slots."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from llama_convert.convert import convert
from llama_convert.format.experts import find_experts
from llama_convert.format.index import Expert
from llama_convert.loader import ExpertCache, PackedTensor, load, matmul
from llama_convert.native import system

EXPERTS, SHAPE = 12, (96, 64)  # more than ten, so that an order by text would scatter them
# Tensors' names, with {} for the expert's number; ordinary tensors; the reads an expert takes.
NAMINGS = {
    "mixtral": (
        [f"model.layers.1.block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 2, 3)],
        ["model.layers.1.block_sparse_moe.gate.weight"],
        1,
    ),
    "qwen": (
        [f"model.layers.1.mlp.experts.{{}}.{role}_proj.weight" for role in ("gate", "up", "down")],
        ["model.layers.1.mlp.shared_expert.up_proj.weight", "model.layers.1.mlp.gate.weight"],
        1,
    ),
    "fused": (
        [f"model.layers.1.mlp.experts.{role}_proj" for role in ("gate_up", "down")],
        ["model.layers.1.mlp.shared_experts.up_proj.weight"],
        2,
    ),
    "gguf": (
        [f"blk.1.ffn_{role}_exps.weight" for role in ("gate", "up", "down")],
        ["blk.1.ffn_gate_inp.weight", "blk.1.ffn_up_shexp.weight"],
        3,
    ),
}


def write_source(folder, naming):
    patterns, others, _ = NAMINGS[naming]
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(SHAPE, np.float32) for name in others}
    for pattern in patterns:
        stack = rng.standard_normal((EXPERTS, *SHAPE), np.float32)
        if "{}" in pattern:
            tensors |= {pattern.format(number): w for number, w in enumerate(stack)}
        else:
            tensors[pattern] = stack
    if naming != "gguf":
        save_file(tensors, folder / "source")
        return tensors
    writer = gguf.GGUFWriter(folder / "source", "qwen2moe")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


@pytest.mark.filterwarnings("ignore:.*not a Marian model")
@pytest.mark.parametrize("dtype", [None, "bf16", "q8_0", "q4_0", "intgemm8"])
@pytest.mark.parametrize("naming", NAMINGS)
def test_experts_reach_their_slots_in_the_fewest_reads(tmp_path, monkeypatch, naming, dtype):
    patterns, _, reads_an_expert = NAMINGS[naming]
    tensors, path = write_source(tmp_path, naming), tmp_path / "moe.bin"
    convert(tmp_path / "source", path, dtype=dtype)
    model, cache = load(path), ExpertCache(path, slots=2)
    assert set(model) == set(tensors)
    assert (cache.layers, cache.expert_count(1)) == ((1,), EXPERTS)
    assert set(cache.weights(1)) == {pattern.replace("{}.", "") for pattern in patterns}

    offsets, read_at, x = [], system.read_at, np.linspace(-1, 1, SHAPE[1])
    monkeypatch.setattr(system, "read_at", lambda *a: offsets.append(a[2]) or read_at(*a))
    for expert in range(EXPERTS):
        with cache.acquire(1, expert) as slot:
            for pattern in patterns:
                name = pattern.format(expert)
                part = (lambda t: t) if name != pattern else (lambda t, e=expert: t[e])
                found = cache.weights(1)[pattern.replace("{}.", "")][slot]
                assert isinstance(found, np.ndarray if dtype in (None, "bf16") else PackedTensor)
                assert np.array_equal(matmul(x, found), matmul(x, part(model[name])))
                assert np.corrcoef(matmul(x, found), part(tensors[name]) @ x)[0, 1] > 0.99
    assert len(offsets) == EXPERTS * reads_an_expert
    assert not any(offset % 4096 for offset in offsets)


@pytest.mark.parametrize(
    "shapes",
    [
        {"experts.0.w": (2, 2), "experts.2.w": (2, 2)},
        {"experts.0.w": (2, 2), "experts.1.w": (2, 3)},
        {"experts.0.w": (2, 2), "experts.v": (2, 2, 2)},
        {"experts.0.w": (2, 2), "experts.w": (1, 2, 2)},
        {"experts.0.w": (0, 2)},
        {"experts.w": (2, 2), "shared_experts.0.w": (2, 2)},
    ],
)
def test_irregular_experts_are_ordinary_tensors(shapes):
    assert find_experts(shapes) == {}


def test_an_encoders_and_a_decoders_layers_stay_apart():
    names = [f"{half}.layers.3.experts.0.w" for half in ("decoder", "encoder")]
    found = find_experts(dict.fromkeys(names, (2, 2)))
    assert [found[name] for name in names] == [Expert(3, 0), Expert(4, 0)]
