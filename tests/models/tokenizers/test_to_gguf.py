import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import processors

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime.text import Text
from support import gguf_llamas as tiny
from support.vocabularies import as_metadata, to_fields


def exported_keys(folder):
    notices = convert(folder, folder.with_name("out.gguf"), force=True).notices
    fields, _ = tiny.read_gguf(folder.with_name("out.gguf"))
    keys = {k.removeprefix("tokenizer.").removeprefix("ggml."): v for k, v in fields.items()}
    return keys | {"notices": " ".join(notices)}


def exported(tmp_path, files, **config):
    return exported_keys(tiny.hugging_face_folder(tmp_path / "m", files=files, **config))


def pipeline(name="smollm"):
    return json.loads(tiny.byte_level_tokenizer(name).to_str())


def test_sentencepiece_with_added_tokens_and_padding(tmp_path):
    model = tiny.sentencepiece_model()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    count = len(pieces)
    options = {
        "added_tokens_decoder": {str(count + 1): {"content": "<|end|>", "special": True}},
        "eos_token": {"content": "<|end|>"},
        "add_prefix_space": False,
    }
    added = {"<tool>": count, "<beyond>": tiny.TOKENS}
    files = {"tokenizer.model": model, "tokenizer_config.json": options, "added_tokens.json": added}
    keys = exported(tmp_path, files)
    assert keys["tokens"][:count] == [pieces.id_to_piece(n) for n in range(count)]
    assert keys["scores"][:count] == [pieces.get_score(n) for n in range(count)]
    assert keys["tokens"][count:-1] == ["<tool>", "<|end|>", f"[PAD{count + 2}]"]
    kinds = [TokenType(keys["token_type"][n]).name for n in (0, 1, 3, 300, count, count + 1, -1)]
    assert kinds == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "USER_DEFINED", "CONTROL", "UNUSED"]
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["eot_token_id"]) == (1, count + 1, 2)
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == (
        "llama",
        True,
        False,
    )
    assert "<beyond>" in keys["notices"]


def test_sentencepiece_scores_are_recovered_from_merges(tmp_path):
    from transformers import LlamaTokenizer

    old = tiny.write_files(tmp_path / "old", {"tokenizer.model": tiny.sentencepiece_model()})
    saved = json.loads(LlamaTokenizer.from_pretrained(old).backend_tokenizer.to_str())
    keys = exported(tmp_path, {"tokenizer.json": saved})
    pieces = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())
    merged = [n for n in range(259, len(pieces)) if len(pieces.id_to_piece(n)) > 1]
    assert sorted(merged, key=keys["scores"].__getitem__) == sorted(merged, key=pieces.get_score)
    assert keys["add_space_prefix"]

    saved["model"]["vocab"]["한"] = len(pieces)
    stale = {"tokenizer.json": saved, "tokenizer.model": tiny.sentencepiece_model()}
    assert exported(tmp_path, stale)["tokens"][len(pieces)] == "한"
    del saved["model"]["merges"][0]
    with pytest.raises(FormatError, match="not SentencePiece's"):
        exported(tmp_path, {"tokenizer.json": saved})


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken"])
def test_the_pre_tokenizer_is_named_by_its_structure(tmp_path, name):
    saved = pipeline(name)
    keys = exported(tmp_path, {"tokenizer.json": saved})
    assert (keys["model"], keys["pre"], keys["add_bos_token"]) == ("gpt2", name, False)
    assert keys["merges"] == [" ".join(pair) for pair in saved["model"]["merges"]]
    assert all(keys["tokens"][number] == text for text, number in saved["model"]["vocab"].items())


def test_ignoring_merges_is_refused_only_if_it_changes_a_word(tmp_path):
    saved = pipeline()
    saved["model"]["ignore_merges"] = True
    assert exported(tmp_path, {"tokenizer.json": saved})["pre"] == "smollm"
    del saved["model"]["merges"][-1]
    with pytest.raises(FormatError, match="ignore_merges"):
        exported(tmp_path, {"tokenizer.json": saved})


@pytest.mark.parametrize(
    ("tokens", "template", "stops", "named"),
    [
        ("<|end|> <|return|> <|call|>", None, "<|return|> <|call|>", ""),  # gpt-oss
        ("<|user|> <|observation|> [gMASK]", None, "<|user|> <|observation|>", "<|user|>"),
        ("<|user|> <|end|>", None, "<|end|>", ""),  # Phi-3
        ("<turn|> <|tool_response>", None, "<turn|> <|tool_response>", ""),
        ("<|eom|> <|eot|>", None, "<|eot|>", ""),  # Muse
        ("<|im_end|> <|eot|>", "<|im_end|>", "<|im_end|>", ""),
    ],
)
def test_a_templates_turn_ends_stop_a_generation_by_every_route(tokens, template, stops, named):
    tokenizer = tiny.byte_level_tokenizer("dbrx")
    tokenizer.add_special_tokens(tokens.split())
    assets = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "</s>"}',
        "chat_template.jinja": (template or tokens).encode(),
    }
    metadata = as_metadata(to_fields(assets, 400)[0])
    wanted = set(map(tokenizer.token_to_id, ["</s>", *stops.split()]))
    assert Text(assets, {}, "m").stop_tokens == Text({}, metadata, "m").stop_tokens == wanted
    assert metadata.get("tokenizer.ggml.eot_token_id") == tokenizer.token_to_id(named)


def test_the_post_processor_decides_on_bos(tmp_path):
    tokenizer = tiny.byte_level_tokenizer("llama-bpe")
    template = processors.TemplateProcessing(single="<unk> $A", special_tokens=[("<unk>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    keys = exported(tmp_path, {"tokenizer.json": tokenizer.to_str().encode()})
    assert (keys["add_bos_token"], keys["bos_token_id"], keys["add_eos_token"]) == (True, 0, False)


@pytest.mark.parametrize("scaled", [False, True])
def test_llama_3_ranks(tmp_path, scaled):
    ranks = tiny.tiktoken_ranks()
    weights = tiny.meta_weights(len(ranks) + 256)
    folder = tiny.meta_folder(
        tmp_path / "m", weights, tiny.ranks_file(ranks), use_scaled_rope=scaled
    )
    keys = exported_keys(folder)
    assert keys["merges"][:7] == ["t h", "h e", "t he", "th e", "Ġ t", "Ġ the", "Ġt he"]
    special = keys["tokens"][len(ranks) :]
    assert special[9] == keys["tokens"][keys["eot_token_id"]] == "<|eot_id|>"
    assert special[8] == ("<|eom_id|>" if scaled else "<|reserved_special_token_4|>")
    assert keys["tokens"][keys["bos_token_id"]] == "<|begin_of_text|>"
    assert keys.get("eom_token_id") == (len(ranks) + 8 if scaled else None)
    assert (keys["pre"], keys["add_bos_token"]) == ("llama-bpe", True)


NAMED = [{"name": "default", "template": "a\nb"}, {"name": "tool_use", "template": "tools"}]


@pytest.mark.parametrize(
    ("files", "tools"),
    [
        ({"tokenizer_config.json": {"chat_template": "a\nb"}}, None),
        ({"chat_template.json": {"chat_template": "a\nb"}}, None),
        ({"tokenizer_config.json": {"chat_template": "x"}, "chat_template.jinja": b"a\r\nb"}, None),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "tools"),
        ({"chat_template.jinja": b"a\nb", "additional_chat_templates/tool_use.jinja": b"t"}, "t"),
    ],
)
def test_chat_templates(tmp_path, files, tools):
    keys = exported(tmp_path, files | {"tokenizer.model": tiny.sentencepiece_model()})
    assert (keys["chat_template"], keys.get("chat_template.tool_use")) == ("a\nb", tools)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("pre_tokenizer.pretokenizers.0.individual_digits", False, "pre-tokenizer.*Digits"),
        ("pre_tokenizer.pretokenizers.1.add_prefix_space", True, "pre-tokenizer"),
        ("pre_tokenizer", {"type": "Whitespace"}, "pre-tokenizer.*Whitespace"),
        ("model.type", "WordPiece", "WordPiece"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("normalizer", {"type": "Lowercase"}, "normalizer.*Lowercase"),
        ("post_processor", {"type": "BertProcessing"}, "post-processor"),
        ("model.vocab.extra", tiny.TOKENS, "embedding has 384 rows"),
        ("added_tokens.0.content", "a", "'a' has two ids"),
        ("added_tokens.0.content", 5, "malformed"),
        ("model.merges", [[1]], "malformed"),
    ],
)
def test_pipelines_that_llama_cpp_lacks_are_refused(tmp_path, path, value, message):
    member = saved = pipeline()
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        member = member[key]
    member[last] = value
    with pytest.raises(FormatError, match=message):
        exported(tmp_path, {"tokenizer.json": saved})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny.sentencepiece_model(model_type="unigram"), "unigram model with byte"),
        (lambda: tiny.sentencepiece_model(model_type="char"), "char model"),
        (lambda: tiny.sentencepiece_model(byte_fallback=False), "byte fallback"),
        (lambda: tiny.sentencepiece_model()[:-3], "tokenizer.model is malformed"),
        (lambda: tiny.ranks_file(tiny.tiktoken_ranks()), "do not make the model's 384"),
        (lambda: None, "neither tokenizer.json nor tokenizer.model"),
    ],
)
def test_unusable_tokenizer_models_are_refused(tmp_path, model, message):
    with pytest.raises(FormatError, match=message):
        exported(tmp_path, {"tokenizer.model": model()} if model() else {})


def test_normalisation_gets_a_notice(tmp_path):
    model = tiny.sentencepiece_model(remove_extra_whitespaces=True)
    assert "normalise" in exported(tmp_path, {"tokenizer.model": model})["notices"]


def test_code_llamas_end_of_infilling_is_a_stop_token(tmp_path):
    model = tiny.sentencepiece_model(user_defined_symbols="▁<EOT>")
    keys = exported(tmp_path, {"tokenizer.model": model})
    assert keys["tokens"][keys["eot_token_id"]] == "▁<EOT>"


def test_the_names_of_chat_templates_are_sorted(tmp_path):
    files = {f"additional_chat_templates/{name}.jinja": b"x" for name in "dbca"}
    keys = exported(tmp_path, files | {"tokenizer.model": tiny.sentencepiece_model()})
    assert keys["chat_templates"] == list("abcd")


def test_a_decoder_that_rewrites_text_is_named(tmp_path):
    saved = pipeline()
    saved["decoder"] = {"type": "Replace", "pattern": {"String": "( "}, "content": "("}
    assert "decoder steps" in exported(tmp_path, {"tokenizer.json": saved})["notices"]


def test_tokenizer_json_overrules_a_tokenizer_model_of_the_same_size(tmp_path):
    from transformers import LlamaTokenizer

    model = tiny.sentencepiece_model()
    old = tiny.write_files(tmp_path / "old", {"tokenizer.model": model})
    saved = LlamaTokenizer.from_pretrained(old).backend_tokenizer.to_str().encode()
    agreeing = exported(tmp_path, {"tokenizer.json": saved, "tokenizer.model": model})
    assert "differ" not in agreeing["notices"]
    other = model.replace(b"the", b"thy")
    keys = exported(tmp_path, {"tokenizer.json": saved, "tokenizer.model": other})
    assert keys["tokens"] == agreeing["tokens"]
    assert "tokenizer.model and tokenizer.json differ" in keys["notices"]
