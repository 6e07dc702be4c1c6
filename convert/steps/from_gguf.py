"""Turning a model with GGUF's names and metadata into Hugging Face's names and files."""

import json
from dataclasses import replace

from ...format.errors import printable
from ...format.gguf.codes import TYPES_ASSET
from ...format.wording import A_FEW, listed
from ...models.config import CONFIG
from ...models.gguf_configs import config_for_gguf, generation_config_for_gguf
from ...models.naming import hugging_face_naming
from ...models.sentence import sentence_files
from ...models.tokenizers.files import has_vocabulary
from ...models.tokenizers.from_gguf import has_gguf_tokenizer, tokenizer_assets
from ..tensors import Source
from .translating import recognise_source, translated


def from_gguf(source: Source) -> tuple[Source, list[str]]:
    """Give the translated model, and notices. Files that came from `--config` are kept."""
    binding = recognise_source(source)
    settings = binding.settings
    notices: list[str] = []
    tensors = translated(source.tensors, binding, hugging_face_naming(settings.family))

    files = {CONFIG: config_for_gguf(settings, source.metadata, source.path)}
    if settings.family.causal:
        files["generation_config.json"] = generation_config_for_gguf(source.metadata, source.path)
    assets = {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
    assets |= sentence_files(settings, source.metadata)
    if not has_vocabulary(source.assets):
        if has_gguf_tokenizer(source.metadata):
            tokenizer, notices = tokenizer_assets(source.metadata, source.path)
            assets |= tokenizer
        else:
            notices.append("the file has no tokenizer, so the folder has none")
    if "pooler" in settings.family.other_parts:
        notices.append("GGUF has no pooler, so do not use transformers' pooler_output")

    assets |= {name: content for name, content in source.assets.items() if name != TYPES_ASSET}
    if binding.left_out:
        notices.append(f"left out its image encoder: {listed(binding.left_out, A_FEW)}")
    result = replace(source, tensors=tensors, assets=assets, metadata={})
    if CONFIG in source.assets:
        recognise_source(result)
    return result, list(map(printable, notices))
