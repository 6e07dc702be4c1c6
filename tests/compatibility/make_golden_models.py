"""Wrote the golden models, with release 1.0 installed. The tests never run it.

PYTHONPATH=tests python tests/compatibility/make_golden_models.py NEW_FOLDER
"""

import lzma
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from llama_convert.convert import convert
from llama_convert.loader import save_state
from llama_convert.loader.torch import load_model, save_generation
from support import golden_models as models

MIXTURE_SETTINGS = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that rounding cannot change the router's choice
    "max_position_embeddings": 64,
}


def write_k_quants(folder, scratch):
    writer = gguf.GGUFWriter(scratch / "model.gguf", "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(models.WIDTH)
    writer.add_feed_forward_length(models.WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, (dtype, _) in models.K_QUANTS.items():
        raw_dtype = gguf.GGMLQuantizationType[dtype.upper()]
        writer.add_tensor(name, models.k_quant_blocks(name), raw_dtype=raw_dtype)
    for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
        writer.add_tensor(f"{name}.weight", np.ones(models.WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    convert(scratch / "model.gguf", folder / "k-quants.bin", layout="avx2")


def write_mixture(path, architecture, scratch):
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**MIXTURE_SETTINGS))
    for salt, parameter in enumerate(model.parameters()):
        parameter.data = torch.from_numpy(models.mixture_weight(tuple(parameter.shape), salt))
    model.save_pretrained(scratch / architecture)
    convert(scratch / architecture, path, dtype="q8_0")


def main(folder, scratch):
    folder.mkdir()
    write_k_quants(folder, scratch)
    tokens, logits = torch.tensor([models.TOKENS]), {}
    for name, architecture in models.MIXTURES.items():
        write_mixture(folder / f"{name}.bin", architecture, scratch)
        logits[name] = load_model(folder / f"{name}.bin")(tokens).logits[0].numpy()
    save_state(logits, folder / "logits.bin")
    model = load_model(folder / "mixtral.bin")
    cache = model(tokens[:, : models.SAVED_TOKENS]).cache
    torch.manual_seed(0)
    save_generation(model, folder / "generation.bin", tokens, cache)
    for path in list(folder.iterdir()):
        path.with_suffix(".bin.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
