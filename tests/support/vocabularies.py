"""Taking a folder's tokenizer through GGUF's keys, to llama.cpp and back."""

import json

import gguf
from tokenizers import Tokenizer

from llama_convert.models.tokenizers.from_gguf import tokenizer_assets
from llama_convert.models.tokenizers.to_gguf import tokenizer_fields

AWKWARD_TEXTS = [
    "It's 1234567 o'clock,  WE'LL go\n\n\tto the naïve CaféBar/\n 東京 🙂 at 3.14159!",
    "runs   of    spaces \t\t and\r\n\r\nlines \n \n   7  88   999 \u00a0\u3000end   ",
    "def f(x):\n        return x**2 # «ça» — Привет, ΟΔΟΣ; 你好。カタカナ ١٢٣ ½ 👩‍👩‍👧 ##ing `$+`",
]
_TYPES = {"u32": "UINT32", "i32": "INT32", "f32": "FLOAT32", "bool": "BOOL", "string": "STRING"}
_TYPES["u8"] = "UINT8"


def folder_assets(folder):
    wanted = (path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".model"))
    return {path.name: path.read_bytes() for path in wanted}


def to_fields(assets, size=None):
    config = json.loads(assets.get("config.json", "{}"))
    found = tokenizer_fields(assets, {}, config, size or config["vocab_size"], "model")
    return found.fields, found.notices + found.differences


def as_metadata(fields):
    return {key: value for key, (value, _) in fields.items()}


def from_fields(fields):
    return Tokenizer.from_buffer(
        tokenizer_assets(as_metadata(fields), "model")[0]["tokenizer.json"]
    )


def vocabulary_file(path, fields):
    """Write a GGUF file with no tensors, which is all that llama-tokenize needs."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, (value, kind) in fields.items():
        element = gguf.GGUFValueType[_TYPES[kind.removesuffix("[]")]]
        types = (gguf.GGUFValueType.ARRAY, element) if kind.endswith("[]") else (element,)
        writer.add_key_value(key, value, *types)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
