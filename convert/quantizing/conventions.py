"""What a tensor's name and its model's family say about how to quantise it."""

import re
from typing import Protocol

from ...format.dtypes import F32, Q4_0, Q8_0, DType
from ...format.lazy import cached_property
from ...models.binding import naming_of
from ...models.jsonfiles import parse_json_object
from ...models.naming import plain_name
from ..marian import layout as marian
from ..tensors import Source

OUTPUT_HEAD = re.compile(
    r"((.*\.)?(lm_head|embed_out|predictions\.decoder)|(model\.)?(output|head|proj_out))\.weight"
)
TOKEN_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|tok_embeddings|token_embd|wte|shared|word_embeddings)\.weight"
)
# Small, and the model is far more sensitive to them than to its matrices.
_SENSITIVE = {
    "router": re.compile(r"(^|\.)(gate|router|shared_expert_gate|ffn_gate_inp\w*)(\.|$)"),
    "norm": re.compile(r"(norm\w*|(^|\.)ln(_\w+|[0-9]*))(\.\w+)?$", re.IGNORECASE),
    "bias": re.compile(r"bias(\.weight)?$"),
    "scale": re.compile(rf"(scales?(_inv)?|{marian.ALPHA_SUFFIX})$"),
}
# transformers holds these in f32 in any model. A routing bias is far larger than the differences
# between the scores that it is added to, so rounding it changes which experts are chosen.
_STAYS_F32 = re.compile(
    r".*\.(e_score_correction_bias|expert_bias|exp_probs_b\.bias|sinks|dt_bias)"
)
_EXPERT_STACK = re.compile(r"expert|_exps|moe|attn_[kv]_b")  # the last has a matrix for each head
_CONV1D_MODELS = ("openai-gpt", "imagegpt", "decision_transformer")  # besides the known families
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
    def is_head(self, name: str) -> bool:
        """Whether this matrix gives the logits."""

    def type_for(self, name: str, dtype: DType) -> DType:
        """Give the type that stands in for the model's `dtype` in this tensor."""

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""


class TorchConventions:
    """Those of PyTorch, Hugging Face and GGUF."""

    def __init__(self, source: Source) -> None:
        self._source = source
        config = parse_json_object(
            source.assets.get("config.json", b"{}"), source.path, "config.json"
        )
        naming = naming_of(source.tensors, source.assets, source.metadata)
        self._has_conv1d = naming.conv1d if naming else config.get("model_type") in _CONV1D_MODELS

    @cached_property
    def _heads(self) -> set[str]:
        """A model that has no head of its own multiplies by its embedding instead."""
        return self._named(OUTPUT_HEAD) or self._named(TOKEN_EMBEDDING)

    @cached_property
    def _staying_f32(self) -> set[str]:
        """A router is kept too in a model that has such tensors, or that is otherwise narrower."""
        tensors, names = self._source.tensors, self._named(_STAYS_F32)
        if names or any(t.dtype.is_float and t.dtype.block_bytes == 2 for t in tensors.values()):
            names |= set(filter(_SENSITIVE["router"].search, tensors))
        return {name for name in names if tensors[name].dtype is F32}

    def _named(self, pattern: re.Pattern[str]) -> set[str]:
        return {name for name in self._source.tensors if pattern.fullmatch(plain_name(name))}

    def is_head(self, name: str) -> bool:
        return name in self._heads

    def type_for(self, name: str, dtype: DType) -> DType:
        if dtype.is_plain:
            return F32 if name in self._staying_f32 else dtype
        return _for_output_layer(dtype) if self.is_head(name) else dtype

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        name = plain_name(name)
        for reason, pattern in _SENSITIVE.items():
            if pattern.search(name):
                return reason
        is_matrix = len(shape) == 2 or (len(shape) == 3 and _EXPERT_STACK.search(name))
        return None if is_matrix else "not a matrix"

    def is_transposed(self, name: str) -> bool:
        return self._has_conv1d and bool(_CONV1D_WEIGHT.search(plain_name(name)))


class MarianConventions:
    """Those of marian-conv. `target` names the output's format."""

    def __init__(self, source: Source, target: str) -> None:
        self._for_fork = target == "bergamot"
        self._for_marian = target in _MARIAN_TARGETS
        tensors = source.tensors
        output = next(filter(None, map(tensors.get, _MARIAN_OUTPUT_LAYERS)), None)
        self._output_names = {name for name, tensor in tensors.items() if tensor == output}

    def is_head(self, name: str) -> bool:
        return name in self._output_names

    def type_for(self, name: str, dtype: DType) -> DType:
        if self.is_head(name):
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
