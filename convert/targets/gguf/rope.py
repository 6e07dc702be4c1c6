"""Rotary position embeddings and their scaling."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ....format.dtypes import F32
from ...arrays.lazy import Constant
from ...tensors import Tensor
from .content import OTHER_CONVERTER, RefusalError, well_formed
from .settings import Settings, count, number

if TYPE_CHECKING:
    from gguf import GGUFWriter

_DEFAULT_BASE = 10_000.0
_MAX_HEAD_WIDTH = 1 << 16
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# llama.cpp reads none of these from a llama's file, and behaves as if they had these values.
_FIXED = {
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}


def add_rope(
    writer: "GGUFWriter", config: Mapping[str, Any], settings: Settings
) -> dict[str, Tensor]:
    """Add RoPE's keys, and give the tensors that its scaling needs."""
    import gguf

    with well_formed("config.json"):
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "yarn", "llama3"):
        raise RefusalError(f"RoPE scaling of type '{kind}' is not supported; {OTHER_CONVERTER}")
    for key, harmless in _FIXED.items():
        if rope.get(key) not in (None, harmless):
            raise RefusalError(
                f"llama.cpp would ignore '{key}': {rope[key]!r:.40} in this model's {kind} RoPE; "
                "export to another format"
            )
    base = float(number(rope, "rope_theta", number(config, "rope_theta", _DEFAULT_BASE)))
    writer.add_rope_dimension_count(settings.head_width)
    writer.add_rope_freq_base(base)
    if kind == "default":
        return {}

    longest = count(config, "max_position_embeddings")
    original = count(config, _ORIGINAL_CONTEXT, count(rope, _ORIGINAL_CONTEXT, longest))
    factor = float(number(rope, "factor", longest / original if kind == "yarn" else None))
    if kind == "llama3":
        name = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS] + ".weight"
        return {name: _llama3_divisors(rope, base, factor, original, settings.head_width)}
    writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
    writer.add_rope_scaling_factor(factor)
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(original)
    return {}


def _llama3_divisors(
    rope: Mapping[str, Any], base: float, factor: float, original: int, head_width: int
) -> Tensor:
    """Slow waves are stretched by `factor`, fast ones not at all, and those between blended."""
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if low >= high or head_width > _MAX_HEAD_WIDTH:
        raise RefusalError("its llama3 RoPE scaling is impossible; mend config.json")
    wavelengths = 2 * np.pi * base ** (np.arange(0, head_width, 2) / head_width)
    kept = np.clip((original / wavelengths - low) / (high - low), 0, 1)
    return Tensor(F32, Constant.of((1 / ((1 - kept) / factor + kept)).astype(np.float32)))
