"""What a tensor's name and its model's family say about how to quantise it."""

import re
from typing import Protocol

from ...format.dtypes import Q4_0, Q8_0, DType
from ...models.jsonfiles import parse_json_object
from ..marian import layout as marian
from ..tensors import Source

OUTPUT_HEAD = re.compile(
    r"((.*\.)?(lm_head|embed_out|predictions\.decoder)|(model\.|module\.)?(output|head|proj_out))"
    r"\.weight"
)
_TOKEN_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|tok_embeddings|token_embd|wte|shared|word_embeddings)\.weight"
)
# Small, and the model is far more sensitive to them than to its matrices.
_SENSITIVE = {
    "router": re.compile(r"(^|\.)(gate|router|shared_expert_gate|ffn_gate_inp\w*)(\.|$)"),
    "norm": re.compile(r"(norm\w*|(^|\.)ln(_\w+|[0-9]*))(\.\w+)?$", re.IGNORECASE),
    "bias": re.compile(r"bias(\.weight)?$"),
    "scale": re.compile(rf"(scales?(_inv)?|{marian.ALPHA_SUFFIX})$"),
}
_EXPERT_STACK = re.compile(r"expert|_exps|moe")
_CONV1D_MODELS = ("gpt2", "openai-gpt")
_CONV1D_WEIGHT = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_MARIAN_OUTPUT_LAYERS = (
    "decoder_ff_logit_out_W",
    "decoder_ff_logit_out_Wt",
    "decoder_Wemb",
    "Wemb",
)
_MARIAN_TARGETS = ("marian", "bergamot")
DOES_NOT_FIT = "shape does not fit"


class Conventions(Protocol):
    def type_for(self, name: str, dtype: DType) -> DType:
        """Give the type that stands in for the model's `dtype` in this tensor."""

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""


class TorchConventions:
    """Those of PyTorch, Hugging Face and GGUF."""

    def __init__(self, source: Source) -> None:
        names = source.tensors
        heads = set(filter(OUTPUT_HEAD.fullmatch, names))
        # A model that has no head of its own multiplies by its embedding instead.
        self._output_heads = heads or set(filter(_TOKEN_EMBEDDING.fullmatch, names))
        config = parse_json_object(
            source.assets.get("config.json", b"{}"), source.path, "config.json"
        )
        self._has_conv1d = config.get("model_type") in _CONV1D_MODELS

    def type_for(self, name: str, dtype: DType) -> DType:
        return _for_output_layer(dtype) if name in self._output_heads else dtype

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        for reason, pattern in _SENSITIVE.items():
            if pattern.search(name):
                return reason
        is_matrix = len(shape) == 2 or (len(shape) == 3 and _EXPERT_STACK.search(name))
        return None if is_matrix else "not a matrix"

    def is_transposed(self, name: str) -> bool:
        return self._has_conv1d and bool(_CONV1D_WEIGHT.search(name))


class MarianConventions:
    """Those of marian-conv. `target` names the output's format."""

    def __init__(self, source: Source, target: str) -> None:
        self._for_fork = target == "bergamot"
        self._for_marian = target in _MARIAN_TARGETS
        tensors = source.tensors
        output = next(filter(None, map(tensors.get, _MARIAN_OUTPUT_LAYERS)), None)
        self._output_names = {name for name, tensor in tensors.items() if tensor == output}

    def type_for(self, name: str, dtype: DType) -> DType:
        if name in self._output_names:
            return _for_output_layer(dtype)
        # Neither an alpha nor a table that is only looked up is multiplied by activations.
        is_operand = not (marian.is_embedding(name) or name.endswith(marian.ALPHA_SUFFIX))
        return dtype if is_operand or not dtype.shifted else marian.INTGEMM8

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        if len(shape) != 2:
            return "not a matrix"
        if name.endswith(marian.ALPHA_SUFFIX):
            # The fork's rule for embeddings catches theirs. 8 bits hold it as 127 / multiplier.
            caught = self._for_fork and marian.is_embedding(name) and dtype is marian.INTGEMM8
            return None if caught else "alpha"
        if not (marian.is_weight(name) or marian.is_embedding(name)):
            return "not one of Marian's weights"
        if not dtype.has_multiplier:
            return None
        if marian.is_embedding(name):
            return None if self._for_fork else "embedding"
        if marian.has_row_per_word(name):
            return "transposed output layer"  # Marian's integer product cannot transpose
        fits = not self._for_marian or marian.fits_tiles(dtype, shape[::-1])
        return None if fits else DOES_NOT_FIT

    def is_transposed(self, name: str) -> bool:
        return not marian.has_row_per_word(name)


def _for_output_layer(dtype: DType) -> DType:
    return Q8_0 if dtype is Q4_0 else dtype  # its errors go straight into the logits


def is_marian(source: Source) -> bool:
    return (
        source.format.startswith("Marian")
        or marian.CONFIG in source.assets
        or marian.has_marian_names(source.tensors)
    )


def conventions_of(source: Source, target: str) -> Conventions:
    if is_marian(source) or target in _MARIAN_TARGETS:
        return MarianConventions(source, target)
    return TorchConventions(source)
