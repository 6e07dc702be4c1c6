"""Turning one of Meta's Llama releases into Hugging Face's names, row order and files."""

import json
from dataclasses import replace

from ...format.errors import FormatError, printable
from ...models.config import CONFIG
from ...models.meta import PARAMS
from ...models.naming import hugging_face_naming
from ...models.tokenizers.from_meta import meta_tokenizer_assets
from ..tensors import Source
from .translating import recognise_source, translated

_VOCABULARY = "tokenizer.model"


def from_meta(source: Source) -> tuple[Source, list[str]]:
    """Give the translated model, and notices of what had to be assumed."""
    if source.assets.keys().isdisjoint((PARAMS, CONFIG)):
        raise FormatError(
            f"{source.path}: it has Meta's names but no {PARAMS} to make a {CONFIG} from; "
            f"convert a folder that holds consolidated.00.pth and its {PARAMS}"
        )
    binding = recognise_source(source)
    settings, notices = binding.settings, list(binding.notices)
    tensors = translated(source.tensors, binding, hugging_face_naming(settings.family))

    # With params.json beside them, some engines would expect Meta's names.
    assets = {name: content for name, content in source.assets.items() if name != PARAMS}
    assets[CONFIG] = json.dumps(binding.config, indent=1).encode()
    if _VOCABULARY in assets:
        content, since_3_1 = assets.pop(_VOCABULARY), bool(binding.config.get("rope_scaling"))
        size = settings.vocabulary
        assets |= meta_tokenizer_assets(content, size, source.path, since_3_1=since_3_1)
    elif "tokenizer.json" not in assets:
        notices.append(f"the model has no {_VOCABULARY}, so the folder has no tokenizer")
    return replace(source, tensors=tensors, assets=assets), list(map(printable, notices))
