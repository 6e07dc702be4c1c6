"""Turning one of Meta's Llama releases into Hugging Face's names, row order and files."""

import json
from dataclasses import replace

from ...format.errors import FormatError
from ...models.config import CONFIG
from ...models.meta import PARAMS
from ...models.naming import hugging_face_naming
from ...models.tokenizers.files import has_vocabulary
from ...models.tokenizers.from_meta import with_hugging_face_tokenizer
from ..source import Source
from .translating import translated


def from_meta(source: Source) -> Source:
    if source.assets.keys().isdisjoint((PARAMS, CONFIG)):
        raise FormatError(
            f"{source.path}: it has Meta's names but no {PARAMS} to make a {CONFIG} from; "
            f"convert a folder that holds consolidated.00.pth and its {PARAMS}"
        )
    binding = source.binding
    source.notices.tell(*binding.notices)
    arranged = translated(source, hugging_face_naming(binding.spec.family))
    assets = source.assets | {CONFIG: json.dumps(binding.config, indent=1).encode()}
    if not has_vocabulary(assets):
        source.notices.tell("the model has no tokenizer.model, so the folder has no tokenizer")
    elif "tokenizer.json" not in assets:
        assets = with_hugging_face_tokenizer(assets, binding.spec.vocabulary, source.path)
    assets.pop(PARAMS, None)  # with it beside them, some engines would expect Meta's names
    return replace(arranged, assets=assets)
