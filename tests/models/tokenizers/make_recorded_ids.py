"""Record llama.cpp 1.0's ids for the split patterns that the packaged llama.cpp lacks.

PYTHONPATH=tests python tests/models/tokenizers/make_recorded_ids.py PATH/TO/llama-tokenize
"""

import json
import sys
import tempfile
from pathlib import Path

from test_round_trip import (
    CHAT,
    RECORDED,
    SIZE,
    TEXT,
    assets_of,
    byte_level,
    mmbert,
    with_added_tokens,
)

from support.oracle import llama_cpp_ids
from support.vocabularies import to_fields, vocabulary_file

NAMES = ["k2-horizon", "laguna", "minicpm5", "mmbert", "spark2_5", "tekken-num3", "ufakzeka"]


def ids(program, name):
    tokenizer = mmbert() if name == "mmbert" else byte_level(name)
    fields, _ = to_fields(assets_of(with_added_tokens(tokenizer)), SIZE)
    with tempfile.TemporaryDirectory() as folder:
        path = vocabulary_file(Path(folder, "vocabulary.gguf"), fields)
        return llama_cpp_ids(lambda _: program, path, TEXT + CHAT)


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(ids(sys.argv[1], name))}' for name in NAMES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
