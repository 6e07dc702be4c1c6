"""Context.generate, beside transformers' own generation."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime import Decoder
from support.forking import skip_unless_children_can_thread
from support.running import pretrained, rewritten
from support.tiny_models import tiny_family, tiny_llama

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


def say(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "second",
    [
        CHAT,
        [say("system", "There is no code."), *CHAT],
        [say("system", "The code is 1234."), *CHAT, say("assistant", "edited"), say("user", "Go")],
        [say("system", "The code is 1234."), *CHAT],
    ],
    ids=["trimmed", "replaced", "edited", "repeated"],
)
def test_a_chat_is_what_its_messages_say(decoder, second):
    used, fresh = decoder.context(), decoder.context()
    list(used.generate([say("system", "The code is 1234."), *CHAT], max_tokens=5))
    before, stream = used.tokens, used.generate(second, max_tokens=9)
    assert used.tokens == before
    assert "".join(stream) == "".join(fresh.generate(second, max_tokens=9))
    assert used.tokens == fresh.tokens
    assert (used.feed([5]) == fresh.feed([5])).all()


def test_a_chat_goes_back_across_longropes_switch(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    options = {"rope_scaling": scaling, "original_max_position_embeddings": 64}
    (tiny_family(tmp_path, "phi3", **options) / "chat_template.jinja").write_text(TEMPLATE)
    convert(tmp_path, tmp_path / "out.bin")
    used, fresh = (Decoder(tmp_path / "out.bin").context() for _ in range(2))
    list(used.generate([*CHAT, say("assistant", "x" * 80)], max_tokens=0))
    for context in (used, fresh):
        list(context.generate(CHAT, max_tokens=0))
    assert len(used.tokens) < 63
    assert (used.feed([5]) == fresh.feed([5])).all()


def test_a_stream_refuses_to_go_on_after_another_chat_of_its_length(decoder):
    context = decoder.context()
    stream = context.generate([say("user", "a")], max_tokens=50)
    next(stream)
    new = len(context.tokens) - len(decoder.text.prompt_tokens([say("user", "a")], 99))
    list(context.generate([say("user", "b")], max_tokens=new))
    with pytest.raises(RuntimeError, match="other tokens"):
        list(stream)


def with_generation_config(folder, tmp_path, settings):
    assets = {"generation_config.json": json.dumps(settings).encode()}
    return Decoder(rewritten(folder.with_suffix(".bin"), tmp_path / "model.bin", assets=assets))


SETTINGS = {
    "suppress_tokens": lambda new: new[1:3],
    "begin_suppress_tokens": lambda new: new[:3],
    "bad_words_ids": lambda new: [new[2:4], new[6:7]],
    "sequence_bias": lambda new: [[new[1:3], -9.0], [[7], 1.5]],
    "no_repeat_ngram_size": lambda new: 2,
    "min_new_tokens": lambda new: 6,
    "min_length": lambda new: 12,
    "forced_eos_token_id": lambda new: 9,
    "exponential_decay_length_penalty": lambda new: [2, 3.0],
}


@pytest.mark.parametrize("key", SETTINGS)
def test_generation_settings_apply_as_in_transformers(folder, tmp_path, key):
    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids

    def wanted(**settings):
        return pretrained(folder).generate(prompt, max_new_tokens=12, **settings)[0].tolist()

    usual = {"repetition_penalty": 0.1} if "ngram" in key else {}
    new = wanted(**usual)[prompt.shape[1] :]
    usual |= {"eos_token_id": [1, new[2]]} if key.startswith("min") else {}
    settings = usual | {key: SETTINGS[key](new)}
    context = with_generation_config(folder, tmp_path, settings).context()
    list(context.generate(PROMPT, max_tokens=12))
    assert context.tokens == wanted(**settings) != wanted(**usual)


def test_the_models_stop_strings_end_the_text(folder, decoder, tmp_path):
    whole = "".join(decoder.context().generate(PROMPT, max_tokens=30))
    stop = next(whole[at : at + 3] for at in range(5, 99) if whole[at : at + 3].isascii())
    context = with_generation_config(folder, tmp_path, {"stop_strings": [stop]}).context()
    assert "".join(context.generate(PROMPT, max_tokens=30)) == whole.partition(stop)[0]


@pytest.mark.parametrize("settings", [{"guidance_scale": 2}, {"repetition_penalty": "high"}])
def test_a_generation_setting_that_cannot_be_applied_is_refused(folder, tmp_path, settings):
    with pytest.raises(FormatError, match=next(iter(settings))):
        with_generation_config(folder, tmp_path, settings).context().generate(PROMPT)


FORK_DURING_FIRST_USE = """
import os, signal, sys, threading, time
from llama_convert.runtime import Decoder

class SlowImport:
    def find_spec(self, name, *_):
        if name == sys.argv[2] and not importing.is_set():
            importing.set()
            time.sleep(0.3)

def answer():
    return list(decoder.context().generate([{"role": "user", "content": "hi"}], max_tokens=2))

decoder, importing = Decoder(sys.argv[1], threads=1), threading.Event()
sys.meta_path.insert(0, SlowImport())
threading.Thread(target=answer).start()
assert importing.wait(20)
if not os.fork():
    signal.alarm(20)
    answer()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("module", ["tokenizers.tokenizers", "jinja2.environment"])
def test_a_child_that_was_forked_during_the_first_text_goes_on(folder, module):
    skip_unless_children_can_thread()
    command = [sys.executable, "-c", FORK_DURING_FIRST_USE, folder.with_suffix(".bin"), module]
    assert subprocess.run(command).returncode == 0
