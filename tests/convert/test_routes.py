"""A model is the same as a folder, as one of our files, as GGUF, and as a folder again."""

import json
import shutil
import warnings

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime import Decoder, Encoder
from support.gguf_llamas import read_gguf
from support.tiny_models import SHAPE, save_tiny, tiny_llama, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")

IDS = st.integers(2, 319)
GENERATION = st.fixed_dictionaries(
    {},
    optional={
        "eos_token_id": st.lists(IDS, min_size=1, max_size=5),
        "do_sample": st.booleans(),
        "temperature": st.sampled_from([0.7, 1.0]),
        "top_k": st.sampled_from([0, 3]),
        "top_p": st.just(0.8),
        "min_p": st.just(0.4),
        "repetition_penalty": st.sampled_from([1.0, 1.3]),
        "suppress_tokens": st.lists(IDS, max_size=200),
        "no_repeat_ngram_size": st.just(1),
        "stop_strings": st.lists(st.sampled_from(["e", "th", "<|im_start|>"]), max_size=2),
    },
)
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ boi_token }}"
TOKENIZER = st.fixed_dictionaries(
    {},
    optional={
        "eos_token": st.just("<|im_end|>"),
        "bos_token": st.none(),
        "boi_token": st.just("<|im_start|>"),
        "chat_template": st.sampled_from([TEMPLATE, TEMPLATE + "<|im_end|>"]),
    },
)
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "query",
    ":",
    "the",
    "ferry",
    "Ferry",
    "left",
]
TEXTS = ["the Ferry left", "left the ferry , the Ferry left the ferry the left left"]
EMBEDDER = st.fixed_dictionaries(
    {
        "1_Pooling/config.json": st.fixed_dictionaries(
            {"word_embedding_dimension": st.just(64), "include_prompt": st.booleans()},
            optional={"pooling_mode_cls_token": st.booleans()},
        ),
        "config_sentence_transformers.json": st.fixed_dictionaries(
            {"prompts": st.just({"query": "query: ", "other": ""})},
            optional={"default_prompt_name": st.just("query"), "truncate_dim": st.just(16)},
        ),
        "sentence_bert_config.json": st.fixed_dictionaries(
            {},
            optional={
                "max_seq_length": st.just(9),
                "do_lower_case": st.booleans(),
                "processing_kwargs": st.just({"text": {"max_length": 7}}),
            },
        ),
        "tokenizer_config.json": st.fixed_dictionaries(
            {},
            optional={
                "model_max_length": st.just(8),
                "truncation_side": st.just("left"),
                "do_lower_case": st.booleans(),
            },
        ),
    }
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, tokenizer = tiny_llama(tmp_path_factory.mktemp("m"), vocab_size=323), tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_tiny(
        tmp_path_factory.mktemp("m"), "BertModel", SHAPE | {"vocab_size": len(WORDS)}
    )
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    stages = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in stages.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def edited(folder, changes, scratch):
    folder = shutil.copytree(folder, scratch / "in")
    for name, content in changes.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content)
        )
    return folder


def by_every_route(folder, cli):
    """Return one of our files from the folder, from its GGUF, and from the folder made of that."""
    sources = [folder, folder.with_name("a.gguf"), folder.with_name("back")]
    convert(sources[0], sources[1])
    convert(sources[1], sources[2], to="hf")
    for source in sources:
        convert(source, source.with_suffix(".bin"))
    for source in sources[1:]:
        assert not json.loads(cli("diff", folder, source, "--json").stdout)["settings"]
    return [source.with_suffix(".bin") for source in sources]


@settings(max_examples=25)
@given(generation=GENERATION, tokenizer=TOKENIZER)
def test_a_decoder_says_the_same(chat_model, tmp_path_factory, cli, generation, tokenizer):
    def behaviour(path):
        decoder, prompts = Decoder(path), ["The ferry"]
        prompts += [[{"role": "user", "content": "hi"}]] * decoder.text.has_chat_template
        found = [decoder.text.stop_tokens, decoder.detokenize(decoder.tokenize("x != 3 , y ?"))]
        for prompt in prompts:
            for temperature in (0, 0.9):
                context = decoder.context()
                text = list(context.generate(prompt, max_tokens=8, temperature=temperature, seed=1))
                found += [text, context.tokens]
        return found

    changes = {"generation_config.json": generation, "tokenizer_config.json": tokenizer}
    folder = edited(chat_model, changes, tmp_path_factory.mktemp("routes"))
    first, *others = map(behaviour, by_every_route(folder, cli))
    assert others == [first, first]
    assert first[0] >= {*generation.get("eos_token_id", [1]), 322}
    assert first[1] == "x != 3 , y ?"


@settings(max_examples=25)
@given(changes=EMBEDDER)
def test_an_embedder_gives_its_librarys_vectors(embedder, tmp_path_factory, cli, changes):
    library = pytest.importorskip("sentence_transformers").SentenceTransformer
    folder = edited(embedder, changes, tmp_path_factory.mktemp("routes"))
    wanted = library(str(folder)).encode(TEXTS)
    found = [Encoder(path).embed(TEXTS) for path in by_every_route(folder, cli)]
    for vectors in (*found, library(str(folder.with_name("back"))).encode(TEXTS)):
        np.testing.assert_allclose(vectors, wanted, atol=0.01)


@pytest.mark.parametrize(
    "own",
    [
        {"transformer_task": "fill-mask"},
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        {"config_args": {"num_hidden_layers": 1}},
    ],
    ids=str,
)
def test_an_embedders_setting_that_is_not_applied_is_refused(embedder, tmp_path, own):
    changes = {"1_Pooling/config.json": {}, "sentence_bert_config.json": own}
    convert(folder := edited(embedder, changes, tmp_path), tmp_path / "a.bin")
    with pytest.raises(FormatError, match="is not supported"):
        Encoder(tmp_path / "a.bin")
    with pytest.raises(FormatError, match="is not supported"):
        convert(folder, tmp_path / "a.gguf")


def test_llama_cpp_gets_what_it_has_keys_for_and_the_rest_is_said(chat_model, tmp_path, cli):
    stated = {"repetition_penalty": 1.5, "top_k": 3, "suppress_tokens": [9], "min_new_tokens": 2}
    folder = edited(chat_model, {"generation_config.json": stated}, tmp_path)
    with warnings.catch_warnings(action="always"):
        result = cli(folder, tmp_path / "a.gguf", "-q")
    assert "does not apply the model's min_new_tokens" in result.stderr
    wanted = {
        "general.sampling.penalty_repeat": 1.5,
        "general.sampling.penalty_last_n": 256,
        "general.sampling.top_k": 3,
        "tokenizer.ggml.suppress_tokens": [9],
        "tokenizer.ggml.clean_spaces": False,
    }
    assert wanted.items() <= read_gguf(tmp_path / "a.gguf")[0].items()
