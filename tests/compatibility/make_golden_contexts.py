"""Wrote the golden contexts, with the release that first saved them. The tests never run it.

PYTHONPATH=tests python tests/compatibility/make_golden_contexts.py NEW_FOLDER
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from llama_convert.convert import convert
from llama_convert.loader import load_state, save_state
from llama_convert.runtime import Decoder
from support import golden_models as models
from support.tiny_models import DECODERS, FAMILY_ROWS, save_tiny

WINDOWED = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "max_position_embeddings": 1024,
}
STRETCHED = {"original_max_position_embeddings": 64, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
VARIATIONS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3}),
    "mistral-window": ("mistral", {"sliding_window": 16}),
    "phi3-longrope": ("phi3", {"rope_scaling": LONG, "original_max_position_embeddings": 64}),
    "qwen2-yarn": (
        "qwen2",
        {"rope_scaling": {"rope_type": "yarn"} | STRETCHED, "max_position_embeddings": 64},
    ),
}


def write_windowed(path, scratch):
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**WINDOWED))
    for salt, parameter in enumerate(model.parameters()):
        parameter.data = torch.from_numpy(models.mixture_weight(tuple(parameter.shape), salt))
    model.save_pretrained(scratch / "gemma3")
    convert(scratch / "gemma3", path, dtype="q8_0")


def digests(scratch):
    """What a saved context says of its model's settings, for each family and both namings."""
    found = {}
    for name, (family, changes) in ({name: (name, {}) for name in DECODERS} | VARIATIONS).items():
        architecture, settings = FAMILY_ROWS[family]
        found[name] = {"class": architecture, "settings": settings | changes}
        save_tiny(scratch / name, architecture, settings | changes)
        convert(scratch / name, scratch / f"{name}.gguf")
        for route, source in {"folder": name, "gguf": f"{name}.gguf"}.items():
            convert(scratch / source, scratch / "model.bin")
            Decoder(scratch / "model.bin").context().save(scratch / "state")
            found[name][route] = load_state(scratch / "state").metadata["settings"]
    return found


def main(folder, scratch):
    folder.mkdir()
    write_windowed(folder / "gemma3.bin", scratch)
    logits = {}
    for name, tokens in models.CONTEXTS.items():
        path = folder / "gemma3.bin" if name == "gemma3" else models.unpack(name, scratch)
        context = Decoder(path).context()
        context.feed(tokens)
        context.save(folder / f"{name}-context.bin")
        logits[name] = context.feed(models.TOKENS, all_logits=True)
    save_state(logits, folder / "context-logits.bin")
    for path in list(folder.iterdir()):
        path.with_suffix(".bin.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in digests(scratch).items())
    (folder / "context-digests.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
