"""Contexts that an earlier release saved still resume, and go on with the bits that they had."""

import json

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.loader import load, load_state, save_state
from llama_convert.runtime import Decoder
from support.golden import FOLDER
from support.golden_models import CONTEXTS, TOKENS, unpack
from support.reference import assert_same_bits

DIGESTS = json.loads((FOLDER / "context-digests.json").read_text())


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_saved_context_goes_on_with_the_same_bits(name, tmp_path):
    decoder, fresh = Decoder(unpack(name, tmp_path)), CONTEXTS[name] + TOKENS
    wanted = load_state(unpack("context-logits", tmp_path))[name]
    context = decoder.context(unpack(f"{name}-context", tmp_path))
    assert context.tokens == CONTEXTS[name]
    assert_same_bits(context.feed(TOKENS, all_logits=True), wanted)
    assert_same_bits(decoder.context().feed(fresh), wanted[-1])


@pytest.mark.parametrize("name", DIGESTS)
def test_the_digest_of_each_familys_settings_is_still_accepted(name, tmp_path):
    pytest.importorskip("transformers")
    from support.tiny_models import save_tiny

    row, path = DIGESTS[name], tmp_path / "model.bin"
    folder = save_tiny(tmp_path / "folder", row["class"], row["settings"])
    convert(folder, tmp_path / "model.gguf")
    for route, source in {"folder": folder, "gguf": tmp_path / "model.gguf"}.items():
        convert(source, path)
        metadata = {"llama_convert.context": 1, "settings": row[route], "cached": 0}
        with load(path) as model:
            arrays = {"tokens": np.array([3], np.int32)}
            save_state(arrays, tmp_path / "state", model=model, metadata=metadata)
        with Decoder(path) as decoder:
            assert decoder.context(tmp_path / "state").tokens == [3]
