"""The source, llama.cpp and the way back from GGUF give the same ids, or a notice says why not."""

import json
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.implementations import BertWordPieceTokenizer

from llama_convert.models.tokenizers.pre_tokenizers import APPROXIMATIONS, PRE_TOKENIZERS
from support import gguf_llamas as tiny
from support.oracle import llama_cpp_ids
from support.tiny_models import PROSE
from support.vocabularies import (
    AWKWARD_TEXTS,
    folder_assets,
    from_fields,
    to_fields,
    vocabulary_file,
)

SIZE = 1024  # more than any tokenizer here has, so each vocabulary is padded
TEXT = " ".join(AWKWARD_TEXTS)
CHAT = "<|turn|>user\nthe ferry <tool> the  <|turn|> rain</s>\n"
RECORDED = Path(__file__).with_name("recorded_ids.json")  # see make_recorded_ids.py


def assets_of(tokenizer, **options):
    options = {"eos_token": "</s>"} | options
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(options).encode(),
    }


def with_added_tokens(tokenizer, **rules):
    tokenizer.add_special_tokens([AddedToken("<|turn|>", special=True, **rules)])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    return tokenizer


def byte_level(name):
    """Merges cross every boundary that the patterns draw, so a wrong split gives other ids."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer(models.BPE(ignore_merges=PRE_TOKENIZERS[name].whole_words))
    tokenizer.pre_tokenizer = spelling
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["</s>"],
        initial_alphabet=spelling.alphabet(),
        max_token_length=4,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    splits = [pre_tokenizers.Split(Regex(p), "isolated") for p in PRE_TOKENIZERS[name].patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    return tokenizer


def wordpiece(**options):
    trained = BertWordPieceTokenizer(**options)
    trained.train_from_iterator([PROSE, TEXT[:150]], 400, min_frequency=1, show_progress=False)
    return Tokenizer.from_str(BertWordPieceTokenizer(trained.get_vocab(), **options).to_str())


@pytest.fixture
def pieces(tmp_path):
    """Return a function from a way of marking spaces to a tokenizer with pieces like Llama 2's."""
    from transformers import LlamaTokenizer

    def make(style):
        old = tiny.write_files(tmp_path / "old", {"tokenizer.model": tiny.sentencepiece_model()})
        tokenizer = LlamaTokenizer.from_pretrained(old, add_bos_token=True).backend_tokenizer
        marking = [normalizers.Replace(" ", "▁")]
        if style in ("first", "always"):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
        elif style == "gemma":
            tokenizer.normalizer = marking[0]
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), *marking])
            tokenizer.pre_tokenizer = None
        return tokenizer

    return make


@pytest.fixture
def check(llama_cpp, tmp_path):
    """Return a function that compares the three, and returns the keys and the notices."""

    def run(
        assets, encode, texts=(TEXT + CHAT,), *, differing=(), size=SIZE, warns=False, recorded=None
    ):
        fields, notices = to_fields(assets, size)
        back, path = from_fields(fields), vocabulary_file(tmp_path / "vocabulary.gguf", fields)
        for text in (*texts, *differing):
            assert back.encode(text).ids == encode(text)
            found = recorded or llama_cpp_ids(llama_cpp, path, text)
            assert (found == encode(text)) == (text in texts)
        assert bool(notices) == bool(differing or warns)
        return fields, " ".join(notices)

    return run


def ids(tokenizer):
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_split_pattern(check, name):
    tokenizer = with_added_tokens(byte_level(name))
    written = to_fields(assets_of(tokenizer), SIZE)[0]["tokenizer.ggml.pre"][0]
    assert written == {"glm4": "llama-bpe", "inkling2": "gpt-4o"}.get(name, name)
    options = {"differing": [TEXT], "texts": [CHAT]} if name == "tiny_aya" else {}
    options["recorded"] = json.loads(RECORDED.read_text()).get(name)
    warns = written in APPROXIMATIONS
    fields, _ = check(assets_of(tokenizer), ids(tokenizer), warns=warns, **options)
    back = from_fields(fields)
    assert back.decode(ids(tokenizer)(TEXT + CHAT), skip_special_tokens=False) == TEXT + CHAT
    assert back.get_vocab() == tokenizer.get_vocab()
    assert back.decode(ids(tokenizer)("<|turn|><tool>")) == "<tool>"


def test_composing_accents_is_named_and_comes_back(check):
    tokenizer = byte_level("qwen2")
    tokenizer.normalizer = normalizers.NFC()
    assert "NFC" in check(assets_of(tokenizer), ids(tokenizer), differing=["nai\u0308ve"])[1]


@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "single_word"])
def test_rules_for_added_tokens_are_named_and_come_back(check, rule):
    tokenizer = with_added_tokens(byte_level("gpt-2"), **{rule: True})
    _, notices = check(assets_of(tokenizer), ids(tokenizer), [TEXT], differing=[CHAT])
    assert "<|turn|>" in notices


@pytest.mark.parametrize("style", ["legacy", "gemma"])
def test_sentencepiece_in_tokenizer_json(check, pieces, style):
    tokenizer = with_added_tokens(pieces(style))
    check(assets_of(tokenizer), ids(tokenizer), [TEXT + CHAT, "  the"])


@pytest.mark.parametrize(("style", "text"), [("first", "</s>the"), ("always", " the")])
def test_a_space_that_only_llama_cpp_adds_is_named(check, pieces, style, text):
    tokenizer = pieces(style)
    assert "space" in check(assets_of(tokenizer), ids(tokenizer), [TEXT], differing=[text])[1]


def test_phi3_drops_the_spaces_after_its_tokens(check, pieces):
    tokenizer = pieces("legacy")
    stripping = [AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|turn|>")]
    tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    fields, _ = check(assets_of(tokenizer), ids(tokenizer))
    assert fields["general.name"][0] == "Phi-3"


def test_a_sentencepiece_model_alone(check):
    model = tiny.sentencepiece_model()
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    check({"tokenizer.model": model}, lambda text: processor.encode(text, add_bos=True), [TEXT])


def test_wordpiece(check):
    tokenizer = wordpiece()
    text = f"{PROSE} {TEXT} [MASK] [SEP]x"
    fields, _ = check(assets_of(tokenizer), ids(tokenizer), [text])
    pair = from_fields(fields).encode("the ferry", "rain")
    assert pair.type_ids == tokenizer.encode("the ferry", "rain").type_ids
    words = "\n".join(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    check({"vocab.txt": words.encode()}, ids(tokenizer), [text])


def test_cased_wordpiece_is_named_and_comes_back():
    tokenizer = wordpiece(lowercase=False)
    fields, notices = to_fields(assets_of(tokenizer), SIZE)
    assert "upper case" in notices[0]
    assert from_fields(fields).encode(TEXT).ids == tokenizer.encode(TEXT).ids


def test_vocab_json_with_merges_saved_on_windows(check, tmp_path):
    tokenizer = tiny.byte_level_tokenizer("gpt-2")
    tokenizer.model.save(str(tmp_path))
    assets = {
        name: b"\xef\xbb\xbf" + (tmp_path / name).read_bytes().replace(b"\n", b"\r\n")
        for name in ("vocab.json", "merges.txt")
    }
    assets["tokenizer_config.json"] = b'{"eos_token": "</s>"}'
    check(assets, ids(tokenizer))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_tokenizers(check, hub_model, name):
    assets = folder_assets(hub_model(name))
    tokenizer = Tokenizer.from_buffer(assets["tokenizer.json"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    special = (token.content for token in tokenizer.get_added_tokens_decoder().values())
    check(assets, ids(tokenizer), [TEXT + " x".join(special)], size=None)
