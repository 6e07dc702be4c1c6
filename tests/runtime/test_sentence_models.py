"""Embedders and rerankers by every route, beside sentence-transformers and llama.cpp."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader.torch import load_model
from llama_convert.runtime import Decoder, Encoder, Reranker, UnsupportedModelError
from support.oracle import relative_error
from support.reference import assert_same_bits
from support.round_trips import edit_config, edit_weights, imported, rewrite_gguf
from support.running import pretrained
from support.sentence_models import (
    ENCODER_ROWS,
    PAIR_TEMPLATE,
    server_scores,
    server_vectors,
    tiny_cross_encoder,
    tiny_embedder,
    tiny_encoder,
)
from support.tiny_models import PROSE, tiny_family, tiny_tokenizer

library = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = ["the ferry left.", "", PROSE[4:90], PROSE * 3, "the <pad> town <pad> was"]
QUERY, SHORT = "the weather?", ["the town was still asleep.", "no", "the captain had made it"]
EMBEDDERS = {
    **{model_type: {} for model_type in ENCODER_ROWS},
    "xlm-roberta": {"pooling": "cls"},
    "modernbert": {"pooling": "cls"},
    "gemma3_text": {"dense": (96, 64)},
    "qwen3": {"pooling": "lasttoken"},
}
NOT_IN_GGUF = ("nomic_bert", "gemma3_text")


def exported(folder):
    convert(folder, folder.with_suffix(".gguf"), force=True)
    return folder.with_suffix(".gguf")


def ours(source):
    convert(source, path := source.with_name(f"{source.name}.bin"))
    return path


def their_scores(folder, query=QUERY, documents=TEXTS):
    model = library.CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, text) for text in documents], activation_fn=torch.nn.Identity())


def assert_close(found, wanted, tolerance=0.003):
    assert (found.dtype, found.shape) == (np.float32, wanted.shape)
    assert relative_error(found, wanted) < tolerance


def assert_returns_whole(cli, folder, path):
    back = imported(path)
    configs = [json.loads((place / "config.json").read_text()) for place in (folder, back)]
    for key in ("model_type", "architectures", "id2label", "pad_token_id"):
        assert configs[1].get(key) == configs[0].get(key) or configs[0][key] == ["Qwen3Model"]
    old, new = (load_file(place / "model.safetensors") for place in (folder, back))
    shapes = [{n.removeprefix("model."): t.shape for n, t in each.items()} for each in (old, new)]
    assert shapes[0] == shapes[1]
    for other in (path, back):
        assert not json.loads(cli("diff", folder, other, "--json").stdout)["settings"]
    assert cli("verify", path).exit_code == 0
    return back


def made_once(make):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        made = {}

        def get(name):
            if name not in made:
                made[name] = make(tmp_path_factory.mktemp(name) / "m", name)
            return made[name]

        return get

    return fixture


def _reranker(folder, name):
    if name != "answering":
        own = {"classifier_pooling": "mean"} if name == "modernbert" else {}
        return tiny_cross_encoder(folder, name, **own)
    tiny_encoder(folder, "qwen3", "ForCausalLM", template=PAIR_TEMPLATE)
    prompts = {"prompts": {"query": "the"}, "default_prompt_name": "query"}
    library.CrossEncoder(str(folder), **prompts).save(str(folder), create_model_card=False)
    return folder


embedder = made_once(lambda folder, name: tiny_embedder(folder, name, **EMBEDDERS[name]))
reranker = made_once(_reranker)


@pytest.mark.parametrize("model_type", EMBEDDERS)
def test_an_embedder_gives_the_librarys_vectors_by_every_route(embedder, cli, model_type):
    folder = embedder(model_type)
    path = exported(folder)
    back = assert_returns_whole(cli, folder, path)
    original, returned = (library.SentenceTransformer(str(place)) for place in (folder, back))
    for name in (None, "query", "document"):
        wanted = original.encode(TEXTS, prompt_name=name)
        assert_close(returned.encode(TEXTS, prompt_name=name), wanted, 1e-4)
        for file in (ours(folder) if name is None else folder.with_name("m.bin"), path):
            assert_close(Encoder(file).embed(TEXTS, prompt_name=name), wanted)
    ids = torch.tensor([[0, *range(9, 40)]])
    states = load_model(ours(path)).base_model(ids).last_hidden_state
    torch.testing.assert_close(states, original[0].model(ids).last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", EMBEDDERS)
def test_llama_cpp_gives_the_librarys_vectors(embedder, llama_cpp, model_type):
    folder, texts = embedder(model_type), [PROSE[4:90], *SHORT]
    found = np.array(server_vectors(llama_cpp("llama-server"), exported(folder), texts))
    assert relative_error(found, library.SentenceTransformer(str(folder)).encode(texts)) < 0.005


@pytest.mark.parametrize("name", [*ENCODER_ROWS, "answering"])
def test_a_reranker_gives_the_librarys_scores_by_every_route(reranker, cli, name):
    folder = reranker(name)
    wanted, files = their_scores(folder), [ours(folder)]
    if name in NOT_IN_GGUF:
        with pytest.raises(FormatError, match=r"llama.cpp has no classifier"):
            exported(folder)
    else:
        files.append(exported(folder))
        assert_close(their_scores(assert_returns_whole(cli, folder, files[1])), wanted, 1e-4)
        ids = torch.tensor([[0, *range(9, 40)]])
        torch.testing.assert_close(*(load_model(f)(ids).logits for f in (files[0], ours(files[1]))))
    for file in files:
        assert_close(Reranker(file).score(QUERY, TEXTS), wanted, 0.01)


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "xlm-roberta", "modernbert", "qwen3", "answering"]
)
def test_llama_server_gives_the_librarys_scores(reranker, llama_cpp, tmp_path, name):
    folder = reranker(name)
    if name == "bert":  # llama.cpp gives every token the first type
        table = "bert.embeddings.token_type_embeddings.weight"
        edit_weights(
            folder := _reranker(tmp_path / "m", name), lambda t: t | {table: t[table][[0, 0]]}
        )
    warnings = convert(folder, path := tmp_path / "m.gguf").warnings
    assert any("second token type" in warning for warning in warnings) == (name == "bert")
    found = np.array(server_scores(llama_cpp("llama-server"), path, QUERY, SHORT))
    if name in ("qwen3", "answering"):  # it reports their sigmoid
        found = np.log(found / (1 - found))
    assert relative_error(found, their_scores(folder, QUERY, SHORT)) < 0.01


def test_another_tools_qwen3_reranker(reranker):
    """It has llama.cpp's template and the two rows, and none of our keys."""
    folder = reranker("answering")
    own = ("true_token_id", "false_token_id", "message_format", "default_prompt_name")
    keys = [f"sentence_transformers.{key}" for key in (*own, "max_seq_length")] + [
        "tokenizer.chat_template"
    ]
    path = rewrite_gguf(exported(folder), dict.fromkeys(keys))
    wanted = their_scores(folder, QUERY, SHORT)
    assert_close(Reranker(path).score(QUERY, SHORT), wanted, 0.01)
    assert_close(their_scores(imported(path, force=True), QUERY, SHORT), wanted, 1e-4)


def test_a_language_model_with_a_template_for_pairs_is_a_reranker(tmp_path):
    folder = tiny_encoder(tmp_path / "m", "qwen3", "ForCausalLM", template=PAIR_TEMPLATE)
    for file in (ours(folder), exported(folder)):
        assert_close(Reranker(file).score(QUERY, TEXTS), their_scores(folder), 0.01)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(reranker, tmp_path, side):
    from transformers import AutoTokenizer

    folder = reranker("bert")
    convert(folder, tmp_path / "m.bin", metadata={"truncation_side": side})
    text = Reranker(tmp_path / "m.bin")._pipeline.text
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side=side)
    words = (PROSE.replace(",", "").replace(".", "").lower().split()[:9]) * 400
    texts = [" ".join(words[:n]) for n in (0, 1, 30, 31, 32, 61, 62, 65, 100, 400)]
    for query in texts:
        wanted = tokenizer([(query, document) for document in texts], truncation=True)
        found = list(text.pairs(query, texts))
        assert [tokens.ids for tokens in found] == wanted["input_ids"]
        assert [tokens.types for tokens in found] == wanted["token_type_ids"]


def test_a_reranker_made_of_modules(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    stages = [
        modules.Transformer(str(tiny_encoder(folder := tmp_path / "m", "modernbert"))),
        modules.Pooling(64, "cls"),
        modules.Dense(64, 64, False, torch.nn.GELU()),
        modules.LayerNorm(64),
        modules.Dense(64, 1, True, torch.nn.Identity(), module_output_name="scores"),
    ]
    library.CrossEncoder(modules=stages).save(str(folder), create_model_card=False)
    assert_close(Reranker(ours(folder)).score(QUERY, TEXTS), their_scores(folder), 0.01)
    with pytest.raises(FormatError, match="would leave out its module Dense"):
        exported(folder)


def test_an_embedder_that_uses_its_chat_template(tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %} the end"
    folder = tiny_embedder(tmp_path / "m", "qwen3", "lasttoken", template=template)
    wanted = library.SentenceTransformer(str(folder)).encode(TEXTS, prompt_name="query")
    for file in (ours(folder), exported(folder)):
        assert_close(Encoder(file).embed(TEXTS, prompt_name="query"), wanted)


def test_an_embedder_that_names_a_head_which_it_lacks(tmp_path):
    """Qwen3-Embedding-8B does, and has a chat template that is not used."""
    folder = tiny_embedder(tmp_path / "m", "qwen3", "lasttoken")
    edit_config(folder, architectures=["Qwen3ForCausalLM"], tie_word_embeddings=False)
    (folder / "sentence_bert_config.json").unlink()
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} and more")
    wanted = library.SentenceTransformer(str(folder)).encode(TEXTS)
    for file in (ours(folder), exported(folder)):
        assert_close(Encoder(file).embed(TEXTS), wanted)
    with pytest.raises(UnsupportedModelError, match="use Encoder"):
        Decoder(ours(folder))


def test_llama_cpps_converter_calls_berts_last_token_an_eos(embedder):
    folder = embedder("bert")
    keys = {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.add_sep_token": False}
    found = Encoder(rewrite_gguf(exported(folder), keys)).embed(TEXTS)
    assert_close(found, library.SentenceTransformer(str(folder)).encode(TEXTS))


def test_nomics_own_keys_and_a_length_past_its_context(tmp_path):
    folder = tiny_embedder(tmp_path / "m", "nomic_bert")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 100}')
    wanted = library.SentenceTransformer(str(folder)).encode(TEXTS)
    own = {"n_embd": 64, "n_inner": 128, "n_layer": 2, "n_head": 4, "rotary_emb_base": 1000}
    native = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    edit_config(folder, [*native, "rope_parameters"], **own, activation_function="swiglu")
    assert_close(Encoder(exported(folder)).embed(TEXTS), wanted)
    edit_config(folder, moe_every_n_layers=2)
    with pytest.raises(UnsupportedModelError, match="moe_every_n_layers"):
        exported(folder)


def test_modernberts_other_settings(tmp_path):
    folder = tiny_cross_encoder(tmp_path / "m", "modernbert", hidden_activation="silu")
    warnings = convert(folder, tmp_path / "m.gguf").warnings
    assert sum("only since 1.0" in warning for warning in warnings) == 2
    assert_close(Reranker(tmp_path / "m.gguf").score(QUERY, TEXTS), their_scores(folder), 0.01)
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
    folder = tiny_cross_encoder(tmp_path / "biased", "modernbert", **biases)
    assert_close(Reranker(ours(folder)).score(QUERY, TEXTS), their_scores(folder), 0.01)
    with pytest.raises(FormatError, match=r"llama.cpp would run .*bias"):
        exported(folder)


def test_a_score_does_not_depend_on_its_batch(reranker, tmp_path):
    convert(reranker("bert"), path := tmp_path / "m.bin", dtype="q8_0")
    alone = np.hstack([Reranker(path, threads=1).score(QUERY, [text]) for text in TEXTS])
    assert_same_bits(Reranker(path).score(QUERY, iter(TEXTS * 3)), np.tile(alone, 3))
    assert Reranker(path).score(QUERY, []).shape == (0,)


def test_what_has_no_score_is_refused(embedder, reranker, llama, tmp_path):
    labels = {"id2label": dict(enumerate(["entails", "neutral", "contradicts"])), "num_labels": 3}
    path = exported(tiny_cross_encoder(tmp_path / "m", "roberta", **labels))
    assert json.loads((imported(path) / "config.json").read_text())["label2id"]["neutral"] == 1
    with pytest.raises(UnsupportedModelError, match="3 values for a pair"):
        Reranker(path)
    with pytest.raises(FormatError, match="has 3 labels"):
        exported(tiny_cross_encoder(tmp_path / "qwen3", "qwen3", **labels))
    with pytest.raises(UnsupportedModelError, match=r"no head that scores.*use Encoder"):
        Reranker(exported(embedder("bert")))
    with pytest.raises(UnsupportedModelError, match=r"no head that scores.*--chat-template"):
        Reranker(llama)
    convert(
        reranker("answering"), path := tmp_path / "a.bin", metadata={"chat_template": "{{ 1 }}"}
    )
    with pytest.raises(UnsupportedModelError, match="does not show the messages"):
        Reranker(path)
    without_pooler = rewrite_gguf(
        exported(reranker("bert")),
        tensors=lambda found: {
            n: t for n, t in found.items() if n not in ("cls.weight", "cls.bias")
        },
    )
    with pytest.raises(FormatError, match=r"2 missing .*cls.weight"):
        Reranker(without_pooler)


def test_wrong_uses_are_refused(embedder, reranker):
    for name in ("bert", "qwen3"):
        for kind in (Encoder, Decoder):
            with pytest.raises(UnsupportedModelError, match="use Reranker"):
                kind(exported(reranker(name)))
    with pytest.raises(ValueError, match="no prompt called 'passage', only query"):
        Encoder(exported(embedder("bert"))).embed(TEXTS, prompt_name="passage")
    model = Reranker(exported(reranker("bert")))
    for query, documents in ((QUERY, "one text"), ([QUERY], TEXTS), (QUERY, [None])):
        with pytest.raises(TypeError):
            model.score(query, documents)


@pytest.mark.parametrize("model_type", ["gemma4_text", "lfm2", "qwen3_5_text"])
def test_other_language_models_pool_their_last_token(tmp_path, model_type):
    """These share keys between layers, or have recurrent state."""
    folder = tiny_family(tmp_path / "m", model_type)
    modules = [{"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Pooling")]
    modules[1]["path"] = "1_Pooling"
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    model, texts = pretrained(folder).base_model, [PROSE, "the ferry", PROSE[:70]]
    with torch.no_grad():
        wanted = [model(torch.tensor([tiny_tokenizer().encode(t)]))[0][0, -1] for t in texts]
    assert_close(Encoder(ours(folder)).embed(texts), torch.stack(wanted).numpy(), 0.01)
