"""Whole models that release 1.0 wrote, and the formulas that their weights come from.

Neither the files nor the formulas may ever change.
"""

import lzma

import numpy as np

from support.golden import FOLDER, ramp

TOKENS = [3, 14, 15, 9, 26, 5, 31, 8]
SAVED_TOKENS = 6  # how many of them the saved generation's cache holds
MIXTURES = {"mixtral": "MixtralForCausalLM", "granite": "GraniteMoeForCausalLM"}
# Model: the tokens of its saved context. The longest reaches into a second page of the cache.
CONTEXTS = {"mixtral": TOKENS[:5], "k-quants": TOKENS, "gemma3": [n * n % 31 for n in range(270)]}
WIDTH = 256  # one block of a k-quant
# Type: the bytes of a block, and where its f16 factors lie.
_BLOCKS = {"q2_K": (84, [80, 82]), "q3_K": (110, [108]), "q4_K": (144, [0, 2])}
_BLOCKS |= {"q5_K": (176, [0, 2]), "q6_K": (210, [208])}
K_QUANTS = {
    "token_embd.weight": ("q6_K", 32),
    "blk.0.attn_q.weight": ("q4_K", WIDTH),
    "blk.0.attn_k.weight": ("q5_K", 64),
    "blk.0.attn_v.weight": ("q6_K", 64),
    "blk.0.attn_output.weight": ("q3_K", WIDTH),
    "blk.0.ffn_gate.weight": ("q2_K", WIDTH),
    "blk.0.ffn_up.weight": ("q4_K", WIDTH),
    "blk.0.ffn_down.weight": ("q3_K", WIDTH),
}


def unpack(name, folder):
    path = folder / f"{name}.bin"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.bin.xz").read_bytes()))
    return path


def k_quant_blocks(name):
    """Return a matrix of the Llama that came from GGUF, as (rows, bytes)."""
    dtype, rows = K_QUANTS[name]
    size, factors = _BLOCKS[dtype]
    blocks = ramp((rows, size), 251, list(K_QUANTS).index(name)).astype(np.uint8)
    for at, factor in zip(factors, (2.0**-13, 2.0**-10), strict=False):
        blocks[:, at : at + 2] = np.array([factor], "<f2").view(np.uint8)
    return blocks


def mixture_weight(shape, salt):
    values = (ramp(shape, 101, salt) ** 2 % 101 - 50).astype(np.float32) / 256
    return values + (len(shape) == 1)
