"""Context.generate, beside transformers' own generation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from llama_convert.convert import convert
from llama_convert.runtime import Decoder
from support.running import pretrained, rewritten
from support.tiny_models import tiny_llama

PROMPT = "The ferry left"
CHAT = [{"role": "user", "content": "Will the weather hold?"}]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>\n\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("llama") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    convert(folder, folder.with_suffix(".bin"))
    return folder


@pytest.fixture(scope="module")
def decoder(folder):
    return Decoder(folder.with_suffix(".bin"))


def with_settings(folder, tmp_path, **settings):
    assets = {"generation_config.json": json.dumps(settings).encode()}
    return Decoder(rewritten(folder.with_suffix(".bin"), tmp_path / "model.bin", assets=assets))


def greedy(folder, ids, count, **options):
    model = pretrained(folder)
    return model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0].tolist()


def answer(context, prompt=PROMPT, max_tokens=20, **options):
    return "".join(context.generate(prompt, max_tokens=max_tokens, **options))


def test_plain_text_is_continued(folder, decoder):
    context, ids = decoder.context(), decoder.tokenize(PROMPT)
    text = answer(context)
    assert context.tokens == greedy(folder, ids, 20)
    assert text == decoder.detokenize(context.tokens[len(ids) :])


def test_a_chat_goes_through_the_template(folder, decoder):
    tokenizer, context = AutoTokenizer.from_pretrained(folder), decoder.context()
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    answer(context, CHAT)
    assert context.tokens == greedy(folder, ids, 20)


@pytest.mark.parametrize("pieces", [["ferry"], list("ferry")], ids=["whole", "letters"])
def test_a_chat_that_goes_on_is_not_read_twice(folder, decoder, pieces):
    context = decoder.context()
    answer(context, CHAT, max_tokens=0)
    context.feed([token for piece in pieces for token in decoder.tokenize(piece)])
    chat = [*CHAT, {"role": "assistant", "content": "ferry"}, *CHAT]
    answer(context, chat, max_tokens=0)
    render = AutoTokenizer.from_pretrained(folder).apply_chat_template
    wanted = render(chat, add_generation_prompt=True, tokenize=False)
    assert decoder.detokenize(context.tokens) == wanted


def test_the_models_repetition_penalty_applies(folder, decoder, tmp_path):
    context = with_settings(folder, tmp_path, repetition_penalty=3.0).context()
    answer(context, max_tokens=40)
    ids = decoder.tokenize(PROMPT)
    assert context.tokens == greedy(folder, ids, 40, repetition_penalty=3.0)
    assert context.tokens != greedy(folder, ids, 40)


def test_a_stop_token_ends_the_text_and_is_not_part_of_it(folder, decoder, tmp_path):
    ids = decoder.tokenize(PROMPT)
    new = greedy(folder, ids, 6)[len(ids) :]
    context = with_settings(folder, tmp_path, eos_token_id=[1, new[-1]]).context()
    assert answer(context) == decoder.detokenize(new[: new.index(new[-1])])


def test_a_seed_repeats(decoder):
    texts = [answer(decoder.context(), temperature=1, top_k=50, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_generation_ends_when_the_context_is_full(decoder):
    context = decoder.context()
    context.feed([5] * (decoder.context_length - 10))
    answer(context, "a")
    assert len(context.tokens) == decoder.context_length
    with pytest.raises(ValueError, match="context length"):
        context.generate("a")


@pytest.mark.parametrize("pieces", [0, 1])
def test_a_stream_refuses_to_go_on_after_another_feed(decoder, pieces):
    context = decoder.context()
    stream = context.generate("The ferry")
    for _ in range(pieces):
        next(stream)
    context.feed([5])

    with pytest.raises(RuntimeError, match="read other tokens"):
        next(stream)
    assert context.tokens[-1] == 5


def test_a_stream_that_is_dropped_leaves_a_context_that_resumes(decoder):
    context = decoder.context()
    next(context.generate(PROMPT))
    context.save(state := bytearray(context.state_size()))
    wanted = decoder.context().feed([*context.tokens, 7]).tobytes()
    assert decoder.context(state).feed([7]).tobytes() == context.feed([7]).tobytes() == wanted


@pytest.mark.parametrize(
    "options", [{"max_tokens": -1}, {"temperature": -1}, {"top_p": 0}], ids=str
)
def test_bad_options_are_refused_before_anything_is_fed(decoder, options):
    context = decoder.context()
    with pytest.raises(ValueError, match=next(iter(options))):
        context.generate(PROMPT, **options)
    assert context.tokens == []


def test_torch_is_never_imported_and_the_tokenizer_only_for_text(folder):
    program = f"""
import sys
from llama_convert.runtime import Decoder
context = Decoder(sys.argv[1]).context()
context.feed([2, 3])
assert not {{"tokenizers", "jinja2"}} & set(sys.modules)
list(context.generate({CHAT}, max_tokens=2))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, folder.with_suffix(".bin")], check=True)


def test_the_chat_example(folder, decoder):
    expected = answer(decoder.context(), CHAT, max_tokens=256)
    example = Path(__file__).parents[2] / "examples" / "chat.py"
    command = [sys.executable, "-X", "utf8", example, folder.with_suffix(".bin")]
    output = subprocess.check_output(command, input=CHAT[0]["content"].encode())
    assert output.decode().splitlines() == f"{expected}\n".splitlines()
