"""Turning a model with GGUF's names and metadata into Hugging Face's names and files."""

import json
from dataclasses import replace

from ...format.gguf.codes import TYPES_ASSET
from ...format.wording import A_FEW, listed
from ...models.config import CONFIG
from ...models.differences import config_for_gguf, generation_config_for_gguf
from ...models.naming import hugging_face_naming
from ...models.sentence import sentence_files
from ...models.tokenizers.files import has_vocabulary
from ...models.tokenizers.from_gguf import has_gguf_tokenizer, tokenizer_assets
from ..source import Source
from .translating import translated


def from_gguf(source: Source) -> Source:
    """Files that came from `--config` are kept."""
    binding, tell = source.binding, source.notices.tell
    spec = binding.spec
    arranged = translated(source, hugging_face_naming(spec.family))
    files = {CONFIG: config_for_gguf(spec, source.metadata, source.path)}
    if spec.family.causal:
        files["generation_config.json"] = generation_config_for_gguf(source.metadata, source.path)
    assets = {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
    assets |= sentence_files(spec, source.metadata)
    if not has_vocabulary(source.assets):
        if has_gguf_tokenizer(source.metadata):
            tokenizer, notices = tokenizer_assets(source.metadata, source.path)
            assets |= tokenizer
            tell(*notices)
        else:
            tell("the file has no tokenizer, so the folder has none")
    if "pooler" in spec.family.other_parts:
        tell("GGUF has no pooler, so do not use transformers' pooler_output")

    assets |= {name: content for name, content in source.assets.items() if name != TYPES_ASSET}
    if binding.left_out:
        tell(f"left out its image encoder: {listed(binding.left_out, A_FEW)}")
    result = replace(arranged, assets=assets, metadata={})
    if CONFIG in source.assets:
        result = replace(result, bound=replace(result, bound=None).binding)
    return result
