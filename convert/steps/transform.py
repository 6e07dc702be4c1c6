"""The steps that a conversion asks for, in the order that they need."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from ...format.container import StrPath
from ...format.errors import FormatError
from ..source import Source
from .adapters.merging import merge_adapter, text_adapter
from .adapters.reading import Adapter, is_adapter, note_adapter_alone
from .completeness import what_is_lacking
from .editing import edit, set_chat_template
from .ngram_tables import gathered
from .prequantized.expanding import expand_weights
from .towers import with_tower, without_unknown_tower
from .translating import apply_gguf_scales, stack_gguf_experts


def transform(
    source: Source,
    *,
    adapters: Sequence[Adapter],
    chat_template: StrPath | None,
    edits: Mapping[str, Any],
    retyping: bool,
    target: str,
    partial: bool,
) -> tuple[Source, dict[str, Any]]:
    """Return the model that is to be written, and the edits that are left for the target."""
    if target == "gguf":
        source = gathered(source)
    if retyping or adapters or target == "gguf":  # otherwise another tool's codes stay bit for bit
        source = expand_weights(source)
    if retyping or adapters or target in ("hf", "safetensors", "npz"):
        source = apply_gguf_scales(source)
    adapted = [change.name for adapter in adapters for change in adapter.changes]
    source = with_tower(source, target, adapted)
    source = reduce(merge_adapter, adapters, source)
    if target == "gguf" and adapters:  # one that changes a tower gave the model a folder's form
        source = gathered(source)
    if is_adapter(source):
        source = text_adapter(source) if target == "gguf" else note_adapter_alone(source)
    if chat_template is not None:
        source = set_chat_template(source, Path(chat_template))
    source, others = edit(source, edits, target)
    if target == "gguf" and not is_adapter(source):
        source = without_unknown_tower(source)
    if lacks := what_is_lacking(source):
        if not partial:
            raise FormatError(f"{lacks[0]}. To convert only what is there, add --partial")
        source.notices.warn(*lacks)
    if target == "gguf":
        source = stack_gguf_experts(source)
    return source, others
