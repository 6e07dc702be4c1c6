"""Importing what llama.cpp's own converter writes. LLAMA_CPP_DIR names its source folder."""

import copy
import os
import subprocess
import sys

import pytest

from support.gguf_llamas import sentencepiece_model
from support.round_trips import assert_same_model, imported
from support.tiny_models import FAMILY_ROWS, VOCABULARY, tiny_family

PADDED = VOCABULARY + 8  # transformers adds tokens to some families' tokenizers
ORIGINAL = {"original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
SETTINGS = {
    "llama": {
        "rope_scaling": ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen2": {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "beta_fast": 2.0}},
    "qwen3": {
        "rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5}
    },
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {"n_ctx": 256},  # the converter reads this old key
    "phi3": ORIGINAL | {"rope_scaling": LONG_ROPE, "partial_rotary_factor": 0.75},
}
# The converter knows byte-level tokenizers only by their hashes. One process converts every model.
PEER = """
import sys, conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outfile", folder + ".gguf", "--outtype", "f32"]
    convert_hf_to_gguf.main()
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if "LLAMA_CPP_DIR" not in os.environ:
        pytest.skip("LLAMA_CPP_DIR does not name llama.cpp's source")
    made = {}
    for name in FAMILY_ROWS:
        folder = tmp_path_factory.mktemp(name) / "m"
        made[name] = tiny_family(
            folder, name, vocab_size=PADDED, **copy.deepcopy(SETTINGS.get(name, {}))
        )
        if name in ("gemma2", "gemma3_text", "phi3"):  # it expects SentencePiece of these
            (folder / "tokenizer.model").write_bytes(sentencepiece_model(vocab_size=VOCABULARY))
    command = [sys.executable, "-c", PEER, *made.values()]
    done = subprocess.run(command, cwd=os.environ["LLAMA_CPP_DIR"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return made


@pytest.mark.parametrize("model_type", FAMILY_ROWS)
def test_the_folder_is_the_original_model(folders, model_type):
    folder = folders[model_type]
    assert_same_model(folder, imported(folder.with_suffix(".gguf")))
