"""Qwen 4, which goes to GGUF and back, and which the runtime does not run."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime import Decoder
from support.gguf_llamas import read_gguf
from support.oracle import llama_cpp_output, relative_error, transformers_output
from support.round_trips import (
    assert_same_model,
    edit_config,
    edit_weights,
    exported,
    imported,
    rewrite_gguf,
)
from support.tiny_models import PROSE, UNRUN_ROWS, tiny_family

TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def tiny_qwen4(folder, model_type="qwen4_exp_text", **settings):
    folder, random = tiny_family(folder, model_type, **settings), np.random.default_rng(0)
    edit_weights(  # the convolution starts out as zeros
        folder,
        lambda old: (
            old | {n: random.random(t.shape, "f4") for n, t in old.items() if "ple.conv" in n}
        ),
    )
    return folder


def add_mtp_layer(tensors):
    random = np.random.default_rng(0)
    own = {"fc_embedding": (64, 64), "fc_hidden": (64, 64)}
    own |= {"pre_fc_norm_embedding": 64, "pre_fc_norm_hidden": 4 * 64}
    added = {f"mtp.{name}.weight": random.random(shape, "f4") for name, shape in own.items()}
    for old, new in (("model.layers.3.", "mtp.layers.0."), ("model.hyper", "mtp.hyper")):
        added |= {n.replace(old, new): t[::-1].copy() for n, t in tensors.items() if old in n}
    return tensors | added


def weights_of(folder):
    """Return a folder's tensors, with the table in one piece."""
    tensors = load_file(folder / "model.safetensors")
    shards = [f"{TABLE}.shard_{n}.weight" for n in range(sum(TABLE in name for name in tensors))]
    return {TABLE: np.concatenate([tensors.pop(name) for name in shards])} | tensors


@pytest.mark.parametrize("model_type", UNRUN_ROWS)
def test_to_gguf_and_back(llama_cpp, tmp_path, model_type):
    folder = tiny_qwen4(tmp_path / "m", model_type, eos_token_id=[1, 0])
    path = exported(folder)
    assert_same_model(folder, imported(path), [*range(5, 30), 1, 7, 8, 0, *range(30, 50)])
    ids, logits = llama_cpp_output(llama_cpp, path, f"{PROSE[:70]}</s>The")
    assert relative_error(logits, transformers_output(folder, ids)[-1]) < 0.01


def test_the_mtp_layer_and_the_hash_come_back_from_either_converter(llama_cpp_convert, tmp_path):
    folder = tiny_qwen4(tmp_path / "m")
    edit_weights(folder, add_mtp_layer)
    edit_config(folder, mtp_num_hidden_layers=1)
    old = weights_of(folder)
    theirs, key = llama_cpp_convert(folder), "qwen4exp.attention.compress_ratios"
    with pytest.raises(FormatError, match=key):  # it leaves the indexer out
        imported(theirs)
    for path in (exported(folder), rewrite_gguf(theirs, {key: [0, 0, 0, 4, 4]})):
        back = imported(path, force=True)
        new = weights_of(back)
        assert new.keys() == old.keys()
        for name in old:
            if old[name].dtype == np.int64:
                assert new[name].tolist() == old[name].tolist()
            np.testing.assert_allclose(new[name], old[name], atol=3e-7)
        assert_same_model(folder, back)


def test_a_table_in_fp8_gets_its_one_scale(tmp_path):
    folder = tiny_qwen4(tmp_path / "m")
    wanted = (8 * weights_of(folder)[TABLE]).astype(ml_dtypes.float8_e4m3fn).astype("f4") / 8
    tensors = {n: torch.from_numpy(t) for n, t in load_file(folder / "model.safetensors").items()}
    tensors |= {n: (8 * t).to(torch.float8_e4m3fn) for n, t in tensors.items() if TABLE in n}
    save_file(
        tensors | {f"{TABLE}.weight_scale": torch.tensor([1 / 8])}, folder / "model.safetensors"
    )
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    assert (read_gguf(exported(folder))[1]["per_layer_token_embd.weight"].data == wanted).all()


def test_a_mix_is_close_to_the_original(llama_cpp, tmp_path):
    folder = tiny_qwen4(tmp_path / "m")
    path = exported(folder, dtype="q6_K")  # these rows are too short for it
    types = {name: tensor.tensor_type.name for name, tensor in read_gguf(path)[1].items()}
    assert types["per_layer_token_embd.weight"] == types["blk.0.hc_ffn_up.weight"] == "Q8_0"
    assert types["blk.3.indexer.q_proj.weight"] == "F32"
    ids, logits = llama_cpp_output(llama_cpp, path, PROSE[:20])
    assert relative_error(logits, transformers_output(folder, ids)[-1]) < 0.1


def test_what_is_refused(tmp_path):
    folder = tiny_qwen4(tmp_path / "m")
    convert(folder, tmp_path / "m.bin")
    for path in (tmp_path / "m.bin", exported(folder)):
        with pytest.raises(FormatError, match="converts, but the runtime does not run it"):
            Decoder(path)
    edit_config(folder, output_gate_type="silu")
    with pytest.raises(FormatError, match="output_gate_type"):
        exported(folder, force=True)
    edit_weights(folder, lambda old: {n: t for n, t in old.items() if "shard_3." not in n})
    with pytest.raises(FormatError, match="not all there"):
        exported(folder, force=True)
