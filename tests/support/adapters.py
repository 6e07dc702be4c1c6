"""Adapters that PEFT wrote, with random values in place of training."""

import json
import warnings
from copy import deepcopy

import peft
import torch

from .running import pretrained


def save_adapter(base, folder, *, tokens=None, seed=1, dtype=torch.float32, **options):
    """Return the base with the adapter attached. `tokens` is the size of a grown vocabulary."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | deepcopy(options)
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about ties and saved embeddings
        torch.manual_seed(seed)
        model = pretrained(base, dtype=dtype)
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
