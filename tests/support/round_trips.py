"""Taking a folder to GGUF and back."""

import json

import gguf
import numpy as np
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


def rewrite_gguf(path, keys=None, tensors=dict):
    """Return a copy of a float file. A key set to None is removed; `tensors` edits the arrays."""
    reader, target = gguf.GGUFReader(path), path.with_name(f"other-{path.name}")
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    fields = {key: (field.contents(), *field.types) for key, field in reader.fields.items()}
    for key, value in (keys or {}).items():
        fields[key] = value is not None and (value, gguf.GGUFValueType.get_type(value))
    for key, field in fields.items():
        if field and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, *field)
    for name, array in tensors({t.name: np.array(t.data) for t in reader.tensors}).items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
