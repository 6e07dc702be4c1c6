"""Taking a folder to GGUF and back."""

import json

from safetensors.numpy import load_file, save_file

from llama_convert.convert import convert
from support.oracle import relative_error, transformers_output

IDS = list(range(5, 300, 7))


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def edit_weights(folder, edit):
    weights = edit(load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def exported(folder, **options):
    convert(folder, folder.with_suffix(".gguf"), **options)
    return folder.with_suffix(".gguf")


def imported(path, **options):
    convert(path, path.with_name("back"), to="hf", **options)
    return path.with_name("back")


def assert_same_model(folder, other, ids=IDS):
    assert relative_error(transformers_output(other, ids), transformers_output(folder, ids)) < 1e-4
