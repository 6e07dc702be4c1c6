"""The source, llama.cpp and the way back from GGUF give the same ids, or a notice says why not."""

import json
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from tokenizers.implementations import BertWordPieceTokenizer

from llama_convert.format import FormatError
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
GPT4 = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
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


def byte_level(name, patterns=None):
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
    splits = [
        pre_tokenizers.Split(Regex(p), "isolated")
        for p in patterns or PRE_TOKENIZERS[name].patterns
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    return tokenizer


def character_level():
    """Gemma's pipeline. Its merges cross spaces, and are not all those that would make a token."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator([*(PROSE + TEXT[:200]).split("\n"), "\n\n"], trainer)
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def mmbert():
    tokenizer = character_level()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n")])
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, special=True)])
    return tokenizer


def unigram_file():
    like_xlm_r = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
    return tiny.sentencepiece_model(model_type="unigram", byte_fallback=False, **like_xlm_r)


@pytest.fixture
def xlm_r(tmp_path):
    from transformers import XLMRobertaTokenizer

    folder = tiny.write_files(tmp_path / "xlm-r", {"sentencepiece.bpe.model": unigram_file()})
    return XLMRobertaTokenizer.from_pretrained(folder).backend_tokenizer


def assert_same_pairs(found, expected):
    pairs = [tokenizer.encode("the ferry", "rain") for tokenizer in (found, expected)]
    assert (pairs[0].ids, pairs[0].type_ids) == (pairs[1].ids, pairs[1].type_ids)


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


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("dbrx", GPT4.replace("N}|", "N}{1,3}|").replace("?+", "?").replace("++", "+")[:-1]),
        ("qwen2", GPT4),
        ("gpt-2", r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s"),
    ],
)
def test_other_spellings_of_a_pattern(check, name, pattern):
    tokenizer = byte_level(name, [pattern])
    assert check(assets_of(tokenizer), ids(tokenizer))[0]["tokenizer.ggml.pre"][0] == name


@pytest.mark.parametrize(("form", "text"), [("NFC", "nai\u0308ve"), ("NFKC", "ﬁ ½")])
def test_composing_accents_is_named_and_comes_back(check, form, text):
    tokenizer = byte_level("qwen2")
    tokenizer.normalizer = getattr(normalizers, form)()
    assert form in check(assets_of(tokenizer), ids(tokenizer), [CHAT], differing=[text])[1]


def test_ignoring_merges_is_named_and_comes_back(check):
    saved = json.loads(byte_level("gpt-4o").to_str())
    saved["model"]["ignore_merges"], saved["model"]["vocab"]["rain"] = (
        True,
        len(saved["model"]["vocab"]),
    )
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    assert "rain" in check(assets_of(tokenizer), ids(tokenizer), [TEXT], differing=["rain"])[1]


def test_gemma4(check):
    tokenizer = with_added_tokens(character_level())
    tokenizer.add_special_tokens(["<turn|>", "<|channel>"])
    text = f"{TEXT}{CHAT}<|channel>a<turn|> {PROSE}"
    fields, _ = check(assets_of(tokenizer), ids(tokenizer), [text])
    assert fields["tokenizer.ggml.model"][0] == "gemma4"
    assert fields["tokenizer.ggml.token_type"][0][tokenizer.token_to_id("<|channel>")] == 4
    assert from_fields(fields).decode(ids(tokenizer)(text)) == tokenizer.decode(
        ids(tokenizer)(text)
    )
    tokenizer.post_processor = processors.Sequence([])
    assert "BOS" in check(assets_of(tokenizer), ids(tokenizer), [], differing=["the"])[1]


def test_merges_that_no_scores_stand_for_are_written_as_they_are(check):
    saved = json.loads(character_level().to_str())
    del saved["model"]["merges"][-1]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    fields, _ = check(assets_of(tokenizer), ids(tokenizer), [TEXT + PROSE])
    assert fields["tokenizer.ggml.model"][0] == "gemma4"


def test_mmbert(check):
    tokenizer = with_added_tokens(mmbert())
    recorded = json.loads(RECORDED.read_text())["mmbert"]
    fields, _ = check(assets_of(tokenizer), ids(tokenizer), recorded=recorded)
    assert (fields["tokenizer.ggml.model"][0], fields["tokenizer.ggml.pre"][0]) == (
        "gpt2",
        "mmbert",
    )


def test_xlm_r_from_either_of_its_files(check, xlm_r):
    texts = [f" {TEXT} ﬁ ＡＢ {PROSE}</s>a <mask> b "]  # noqa: RUF001
    config = json.dumps({"model_type": "xlm-roberta"}).encode()
    for assets in (assets_of(xlm_r), {"sentencepiece.bpe.model": unigram_file()}):
        fields, _ = check(assets | {"config.json": config}, ids(xlm_r), texts)
        back = from_fields(fields)
        assert_same_pairs(back, xlm_r)
        assert back.get_vocab() == xlm_r.get_vocab()
        assert back.decode(ids(xlm_r)(PROSE)) == xlm_r.decode(ids(xlm_r)(PROSE))
        assert fields["tokenizer.ggml.add_sep_token"][0]
    with pytest.raises(FormatError, match="camembert splits"):
        to_fields(assets | {"config.json": b'{"model_type": "camembert"}'}, SIZE)


@pytest.mark.parametrize(
    ("style", "differing", "named"),
    [("e5", ["the "], "at the end"), ("stripped", [], ""), ("no table", ["a\tb"], "tabs")],
)
def test_unigrams_ways_with_spaces_are_named_and_come_back(check, xlm_r, style, differing, named):
    table, runs = xlm_r.normalizer, Regex(" {2,}")
    steps = {
        "e5": [table, normalizers.Replace(runs, " ")],
        "stripped": [table, normalizers.Strip(left=False), normalizers.Replace(runs, "▁")],
    }
    xlm_r.normalizer = normalizers.Sequence(steps.get(style, []))
    if style in steps:
        xlm_r.pre_tokenizer = pre_tokenizers.Metaspace()
    texts = ["  the ferry   left 東京", "the"]
    assert named in check(assets_of(xlm_r), ids(xlm_r), texts, differing=differing)[1]


@pytest.mark.parametrize("stage", ["normalizer", "pre_tokenizer"])
def test_a_step_before_unigram_that_llama_cpp_lacks_is_refused(xlm_r, stage):
    lacking = {
        "normalizer": normalizers.Lowercase(),
        "pre_tokenizer": pre_tokenizers.WhitespaceSplit(),
    }
    setattr(xlm_r, stage, lacking[stage])
    with pytest.raises(FormatError, match=r"in tokenizer\.json is unknown"):
        to_fields(assets_of(xlm_r), SIZE)


@pytest.mark.parametrize("collapses", [False, True])
def test_a_unigram_model_alone(check, collapses):
    options = {"byte_fallback": False, "remove_extra_whitespaces": collapses}
    model = tiny.sentencepiece_model(model_type="unigram", **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    check(
        {"tokenizer.model": model}, lambda t: processor.encode(t, add_bos=True), [f" {TEXT}{PROSE}"]
    )


@pytest.mark.parametrize("framing", ["roberta", "bert", "modernbert"])
def test_an_encoders_pairs_come_back(check, framing):
    tokenizer = byte_level("gpt-2")
    tokenizer.add_special_tokens(["<s>", "<mask>"])
    start, end = ("<s>", tokenizer.token_to_id("<s>")), ("</s>", 0)
    tokenizer.post_processor = {
        "roberta": processors.RobertaProcessing(end, start),
        "bert": processors.BertProcessing(end, start),
        "modernbert": processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B </s>", [start, end]
        ),
    }[framing]
    fields, _ = check(assets_of(tokenizer, mask_token="<mask>"), ids(tokenizer))
    assert_same_pairs(from_fields(fields), tokenizer)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_model_that_transformers_saved_again(check, tmp_path, legacy):
    from transformers import TokenizersBackend

    like_ernie = {"user_defined_symbols": "<tool>,a|b", "add_dummy_prefix": False}
    model = tiny.sentencepiece_model(**{} if legacy else like_ernie)
    folder = tiny.write_files(tmp_path / "old", {"tokenizer.model": model})
    tokenizer = TokenizersBackend.from_pretrained(folder, legacy=legacy).backend_tokenizer
    check(assets_of(tokenizer), ids(tokenizer), [f" {TEXT}<tool> the a|b</s>{PROSE}"])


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
    assets["merges.txt"] = assets["merges.txt"].replace(b"\r", b" \r") + b"  "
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


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_real_encoders_without_their_tokenizer_json(check, name):
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"])
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    assets = folder_assets(Path(folder))
    tokenizer = Tokenizer.from_buffer(assets.pop("tokenizer.json"))
    fields, _ = check(assets, ids(tokenizer), [f"{TEXT}</s>a<mask>"], size=None)
    assert_same_pairs(from_fields(fields), tokenizer)
