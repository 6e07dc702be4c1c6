"""What a tensor's name and its model's family say about how to quantise it."""

import re

from .jsonfiles import parse_json_object
from .tensors import Source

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
    "scale": re.compile(r"scales?(_inv)?$"),
}
_EXPERT_STACK = re.compile(r"expert|_exps|moe")
_CONV1D_MODELS = ("gpt2", "openai-gpt")
_CONV1D_WEIGHT = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


class Conventions:
    """Those of PyTorch, Hugging Face and GGUF."""

    def __init__(self, source: Source) -> None:
        names = source.tensors
        heads = set(filter(OUTPUT_HEAD.fullmatch, names))
        # A model that has no head of its own multiplies by its embedding instead.
        self.output_heads = heads or set(filter(_TOKEN_EMBEDDING.fullmatch, names))
        config = parse_json_object(
            source.assets.get("config.json", b"{}"), source.path, "config.json"
        )
        self._has_conv1d = config.get("model_type") in _CONV1D_MODELS

    def reason_to_keep(self, name: str, shape: tuple[int, ...]) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""
        for reason, pattern in _SENSITIVE.items():
            if pattern.search(name):
                return reason
        is_matrix = len(shape) == 2 or (len(shape) == 3 and _EXPERT_STACK.search(name))
        return None if is_matrix else "not a matrix"

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""
        return self._has_conv1d and bool(_CONV1D_WEIGHT.search(name))


def conventions_of(source: Source) -> Conventions:
    return Conventions(source)
