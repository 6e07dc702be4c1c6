"""What a service asks of `generate`: options, why it ended, rewinding and many texts at once."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from llama_convert.convert import convert
from llama_convert.runtime import Decoder
from llama_convert.runtime import decoder as decoder_module
from support.reference import assert_same_bits
from support.running import pretrained, rewritten
from support.tiny_models import PROSE, VOCABULARY, tiny_family

PROMPT = "The ferry left"
CHAT = [{"role": "user", "content": "Will the weather hold?"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if enable_thinking is false %}(quickly){% endif %}"
)
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MODELS = {
    "llama": {},
    "gemma3_text": {"max_position_embeddings": 640, "tie_word_embeddings": False},  # windows
    "lfm2": {"max_position_embeddings": 640, "tie_word_embeddings": False},  # recurrent
    "mixtral": {},
    "phi3": {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 16},
}


def saved_model(tmp_path_factory, family, dtype=None):
    folder = tiny_family(tmp_path_factory.mktemp(family) / "model", family, **MODELS[family])
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    convert(folder, folder.with_suffix(".bin"), dtype=dtype)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_model(tmp_path_factory, "llama")


@pytest.fixture(scope="module")
def decoder(folder):
    return Decoder(folder.with_suffix(".bin"))


@pytest.fixture(scope="module", params=MODELS)
def any_decoder(request, tmp_path_factory):
    return Decoder(saved_model(tmp_path_factory, request.param, "q8_0").with_suffix(".bin"))


def generated(decoder, prompt=PROMPT, max_tokens=20, **options):
    context = decoder.context()
    return context, "".join(context.generate(prompt, max_tokens=max_tokens, **options))


def greedy(folder, decoder, **options):
    ids = torch.tensor([decoder.tokenize(PROMPT)])
    return pretrained(folder).generate(ids, max_new_tokens=20, **options)[0].tolist()


def with_settings(folder, tmp_path, **settings):
    assets = {"generation_config.json": json.dumps(settings).encode()}
    return Decoder(rewritten(folder.with_suffix(".bin"), tmp_path / "model.bin", assets=assets))


def forcing(decoder, text):
    """Return a logits processor that makes PROMPT go on with this text."""
    start, ids = len(decoder.tokenize(PROMPT)), decoder.tokenize(text)
    return lambda tokens, _: np.arange(VOCABULARY) == ids[len(tokens) - start]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["harbour", "e har"], " 東 th", "stop"),  # inside one token, and across several
        ("東", " ", "stop"),
        (["harbours", "dawn!"], " 東 the harbour at dawn", "length"),
        ("dawn", " 東 the harbour at ", "stop"),  # with the last token
        ("ferry", " 東 the harbour at dawn", "length"),  # only in the prompt
    ],
)
def test_stop_strings(decoder, stop, text, reason):
    whole, context = " 東 the harbour at dawn", decoder.context()
    options = {
        "max_tokens": len(decoder.tokenize(whole)),
        "logits_processor": forcing(decoder, whole),
    }
    assert "".join(context.generate(PROMPT, stop=stop, **options)) == text
    assert context.finish_reason == reason


def test_why_a_generation_ended(decoder):
    context = decoder.context()
    assert (context.finish_reason, context.logprobs) == (None, [])
    list(context.generate(PROMPT, logits_processor=forcing(decoder, " a</s>")))
    assert context.finish_reason == copy.copy(context).finish_reason == "stop"
    assert len(context.logprobs) == len(decoder.tokenize(" a</s>"))
    next(stream := context.generate(PROMPT, max_tokens=9))
    assert context.finish_reason is None
    list(stream)
    assert (context.finish_reason, len(context.logprobs)) == ("length", 9)
    list(context.generate(PROMPT, max_tokens=0))
    assert (context.finish_reason, context.logprobs) == ("length", [])
    list(context.generate("a", logits_processor=lambda *_: np.arange(VOCABULARY) == 9))
    assert (context.finish_reason, len(context.tokens)) == ("length", decoder.context_length)


def test_logprobs_are_the_models_own(folder, decoder):
    context, _ = generated(decoder, temperature=2, top_k=9, repetition_penalty=2, seed=0)
    ids, count = torch.tensor(context.tokens), len(context.logprobs)
    with torch.no_grad():
        rows = pretrained(folder)(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)
    np.testing.assert_allclose(context.logprobs, rows[range(count), ids[-count:]], atol=5e-3)


def test_the_callers_repetition_penalty_overrules_the_models(folder, tmp_path):
    decoder = with_settings(folder, tmp_path, repetition_penalty=0.5, penalty_last_n=2)
    found = [generated(decoder, repetition_penalty=n)[0].tokens for n in (0.2, 1, 3)]
    assert found == [greedy(folder, decoder, repetition_penalty=n) for n in (0.2, 1.0, 3.0)]
    assert found[0] != found[1] != generated(decoder)[0].tokens


def test_the_callers_min_p_overrules_the_models(folder, decoder, tmp_path):
    strict, drawing = with_settings(folder, tmp_path, min_p=1), {"temperature": 1, "seed": 0}
    best, drawn = generated(decoder)[1], generated(decoder, **drawing)[1]
    assert generated(decoder, min_p=1, **drawing)[1] == generated(strict, **drawing)[1] == best
    assert generated(strict, min_p=0, **drawing)[1] == drawn != best


def test_logits_processors_come_after_the_penalty_as_in_transformers(folder, decoder):
    def shifted(tokens, scores):
        scores[..., 2 + len(np.ravel(tokens)) % 3 :: 3] += 2
        return scores - 1

    theirs = transformers.NoRepeatNGramLogitsProcessor(1)
    for processors in ([shifted], [shifted, theirs]):
        options = {"repetition_penalty": 0.3, "logits_processor": processors}
        wanted = greedy(folder, decoder, **options)
        assert generated(decoder, **options)[0].tokens == wanted
        assert wanted != greedy(folder, decoder, repetition_penalty=0.3)


@pytest.mark.parametrize(
    "processor",
    [lambda *_: None, lambda _, s: s[1:], lambda _, s: s * np.nan, lambda _, s: s - np.inf],
)
def test_a_processor_that_returns_no_scores_is_named_and_the_context_goes_on(decoder, processor):
    context = decoder.context()
    with pytest.raises(ValueError, match="logits_processor"):
        list(context.generate(PROMPT, logits_processor=processor))
    assert "".join(context.generate("", max_tokens=20)) == generated(decoder)[1]


def test_tools_and_template_arguments(folder, decoder):
    arguments = {"enable_thinking": False}
    context, _ = generated(decoder, CHAT, 0, tools=TOOLS, template_arguments=arguments)
    render = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    assert context.tokens == render(CHAT, tools=TOOLS, **arguments)["input_ids"]
    assert decoder.detokenize(context.tokens).endswith("(quickly)")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stop": ""}, ValueError, "stop string is empty"),
        ({"stop": ["a", ""]}, ValueError, "stop string is empty"),
        ({"stop": [1]}, TypeError, "stop must be"),
        ({"stop": b"a"}, TypeError, "stop must be"),
        *(({"min_p": n}, ValueError, "min_p") for n in (-0.1, 1.1, np.nan)),
        *(({"repetition_penalty": n}, ValueError, "above 0") for n in (0, -1, np.inf, np.nan)),
        ({"logits_processor": 3}, TypeError, "logits_processor"),
        ({"tools": TOOLS[0]}, TypeError, "JSON schemas"),
        ({"tools": [print]}, TypeError, "JSON schemas"),
        ({"tools": TOOLS, "prompt": PROMPT}, ValueError, "not plain text"),
        ({"template_arguments": ["a"]}, TypeError, "template_arguments"),
        ({"template_arguments": {"messages": []}}, ValueError, "cannot set 'messages'"),
    ],
    ids=str,
)
def test_a_bad_option_leaves_the_context_as_it_was(decoder, options, error, message):
    context, _ = generated(decoder, max_tokens=3)
    before, options = copy.copy(context), {"prompt": CHAT} | options
    with pytest.raises(error, match=message):
        context.generate(**options)
    with pytest.raises(error, match=message):
        decoder.generate([options.pop("prompt")], **options)
    for name in ("tokens", "finish_reason", "logprobs"):
        assert getattr(context, name) == getattr(before, name)


def test_a_rewound_context_is_one_that_read_less(any_decoder):
    context = any_decoder.context()
    context.feed(np.arange(min(any_decoder.context_length - 40, 560)) % VOCABULARY)
    for back in (0, 1, 30, 270, 999):
        list(context.generate(PROMPT, max_tokens=5))
        kept = context.tokens[: max(len(context.tokens) - back, 0)]
        context.rewind(len(kept))
        assert context.tokens == kept
        context.save(state := bytearray(context.state_size()))
        wanted = any_decoder.context().feed([*kept, 7])
        assert_same_bits(any_decoder.context(state).feed([7]), wanted)
        assert_same_bits(context.feed([7]), wanted)


def test_rewinding_to_where_a_generation_began_reads_nothing_again(any_decoder, monkeypatch):
    network, context, rows = any_decoder._network, any_decoder.context(), []
    context.feed([5] * 200)
    step, prompt = network.step, any_decoder.tokenize(PROMPT)
    monkeypatch.setattr(
        network, "step", lambda feeds: rows.append(len(feeds[0].ids)) or step(feeds)
    )
    texts = []
    for _ in range(3):
        texts.append("".join(context.generate(PROMPT, max_tokens=1)))
        context.rewind(200)
    assert (len(set(texts)), sum(rows)) == (1, 3 * len(prompt))


def test_an_empty_prompt_goes_on(any_decoder):
    whole, _ = generated(any_decoder, max_tokens=12)
    context, _ = generated(any_decoder, max_tokens=5)
    list(context.generate("", max_tokens=7))
    assert context.tokens == whole.tokens
    context.rewind(len(any_decoder.tokenize(PROMPT)))
    list(context.generate("", max_tokens=12))
    assert (context.tokens, context.logprobs) == (whole.tokens, whole.logprobs)


def test_a_bad_rewind_changes_nothing_and_a_good_one_ends_a_stream(decoder):
    context = decoder.context()
    next(stream := context.generate(PROMPT))
    before = context.tokens
    for length, error in ((len(before) + 1, ValueError), (-1, ValueError), (1.0, TypeError)):
        with pytest.raises(error):
            context.rewind(length)
    assert context.tokens == before
    next(stream)
    context.rewind(1)
    with pytest.raises(RuntimeError, match="other tokens"):
        next(stream)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1, "min_p": 0.1, "seed": 3, "repetition_penalty": 1.5, "stop": ["e", " "]},
    ],
    ids=["greedy", "drawn"],
)
def test_each_text_of_a_batch_is_what_it_would_be_alone(any_decoder, options, monkeypatch):
    monkeypatch.setattr(decoder_module, "_MOST_TEXTS", 4)
    limit = any_decoder.context_length
    prompts = [PROMPT, CHAT, "a", "#" * (limit - 3), PROSE, "#" * limit, PROMPT, "東京", "#" * 250]
    alone = [generated(any_decoder, prompt, 12, **options)[1] for prompt in prompts]
    assert any_decoder.generate(iter(prompts), max_tokens=12, **options) == alone
    assert len(set(alone)) > 4


def test_a_batch_shares_its_passes(decoder, monkeypatch):
    network, passes = decoder._network, []
    run = network.run
    monkeypatch.setattr(network, "run", lambda *a, **k: passes.append(len(a[1])) or run(*a, **k))
    decoder.generate([PROMPT] * 8, max_tokens=5)
    assert passes == [8] * 5


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        (["a", "b", "#" * 257], ValueError, "^prompt 2: 257 tokens exceed"),
        (["a", "# " * 99_999], ValueError, "^prompt 1: .*context length"),
        (["a", ""], ValueError, "^prompt 1: .*no tokens"),
        (["\ud800"], ValueError, "^prompt 0: .*surrogate"),
        (["a", None], TypeError, "^prompt 1: "),
        (CHAT, ValueError, "^prompt 0: a chat is a list"),
        ("text", TypeError, "list of prompts"),
    ],
)
def test_a_bad_prompt_is_named_before_any_is_read(decoder, monkeypatch, prompts, error, message):
    monkeypatch.setattr(decoder._network, "step", None)
    with pytest.raises(error, match=message):
        decoder.generate(prompts)
    assert decoder.generate([]) == []
