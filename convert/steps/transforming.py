"""The steps that a conversion asks for, in the order that they need."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from ...format.container import StrPath
from ..tensors import Source
from .adapters import Adapter, merge_adapter, note_if_adapter
from .editing import set_chat_template, set_known_keys
from .prequantized import expand_weights
from .text_model import text_model


def transform(
    source: Source,
    *,
    adapters: Sequence[Adapter],
    chat_template: StrPath | None,
    edits: Mapping[str, Any],
    retyping: bool,
    to_gguf: bool,
    keeps_gguf_keys: bool,
) -> tuple[Source, dict[str, Any]]:
    """Give the model that is to be written, and the edits that are left for the target to make."""
    if retyping or adapters or to_gguf:  # otherwise another tool's codes stay bit for bit
        source = expand_weights(source)
    source = note_if_adapter(reduce(merge_adapter, adapters, source))
    if chat_template is not None:
        source = set_chat_template(source, Path(chat_template))
    source, others = set_known_keys(source, edits, keeps_gguf_keys=keeps_gguf_keys)
    return text_model(source) if to_gguf else source, others
