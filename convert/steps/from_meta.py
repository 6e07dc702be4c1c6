"""Turning one of Meta's Llama releases into Hugging Face's names, row order and files."""

import json
from dataclasses import replace

from ...format.errors import FormatError, printable
from ...models import meta as meta_llama
from ...models.jsonfiles import parse_json_object
from ...models.tokenizers.from_meta import meta_tokenizer_assets
from ..arrays.rotary import deinterleave_rows
from ..tensors import Source

_PARAMS, _VOCABULARY = "params.json", "tokenizer.model"


def from_meta(source: Source) -> tuple[Source, list[str]]:
    """Give the translated model, and notices of what had to be assumed."""
    if _PARAMS not in source.assets:
        raise FormatError(
            f"{source.path}: it has Meta's names but no {_PARAMS} to make a config.json from; "
            f"convert a folder that holds consolidated.00.pth and its {_PARAMS}"
        )
    params = parse_json_object(source.assets[_PARAMS], source.path, _PARAMS)
    shapes = {name: tensor.model_shape for name, tensor in source.tensors.items()}
    config, notices = meta_llama.hugging_face_config(params, shapes, source.path)
    tensors = {}
    for old, new in meta_llama.hugging_face_names(source.tensors, source.path).items():
        tensors[new] = source.tensors[old]
        if heads := meta_llama.rotary_heads(new, config):
            if shapes[old][:1] != (heads * config["head_dim"],):
                raise FormatError(
                    f"{source.path}: tensor '{old}' has shape {shapes[old]}, which does not fit "
                    f"{_PARAMS}; convert all of the model's shards, with its own {_PARAMS}"
                )
            tensors[new] = deinterleave_rows(tensors[new], heads)

    # With params.json beside them, some engines would expect Meta's names.
    assets = {name: content for name, content in source.assets.items() if name != _PARAMS}
    assets["config.json"] = json.dumps(config, indent=1).encode()
    if _VOCABULARY in assets:
        content, since_3_1 = assets.pop(_VOCABULARY), config["rope_scaling"] is not None
        size = config["vocab_size"]
        assets |= meta_tokenizer_assets(content, size, source.path, since_3_1=since_3_1)
    else:
        notices.append(f"the model has no {_VOCABULARY}, so the folder has no tokenizer")
    return replace(source, tensors=tensors, assets=assets), list(map(printable, notices))
