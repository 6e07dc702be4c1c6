"""Running transformers models, and changing the files that they come from."""

import json
from pathlib import Path

import torch
import transformers

from llama_convert.format import save
from llama_convert.loader import load

TOKENS = torch.randint(2, 320, (2, 24), generator=torch.Generator().manual_seed(0))


def pretrained(folder, **options):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, **options)


def outputs(model, tokens=TOKENS):
    """Return the logits or, without a head, the last hidden states."""
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **decoder)[0]


def relative_error(found, wanted):
    return ((found.float() - wanted).norm() / wanted.norm()).item()


def rewritten(path, target, *, config=None, tensors=None, assets=None):
    """Copy a lossless file with some things changed; None removes a tensor or an asset."""
    with load(path) as model:
        all_assets = dict(model.assets)
        if config:
            changed = json.loads(all_assets["config.json"]) | config
            all_assets["config.json"] = json.dumps(changed).encode()
        save(
            _present(dict(model) | (tensors or {})),
            target,
            assets=_present(all_assets | (assets or {})),
        )
    return target


def _present(items):
    return {name: item for name, item in items.items() if item is not None}
