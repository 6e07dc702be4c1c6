"""What an embedder's or a reranker's GGUF file holds besides its transformer."""

from typing import Any

import numpy as np

from ....format.dtypes import F32
from ....models.family import POOLING_CODES, RANK
from ....models.gguf_metadata import CLASSIFIER_TENSOR, LABELS_KEY
from ....models.roles import Role
from ....models.sentence import (
    DENSE_TENSORS,
    NO_PAIRS,
    RERANK_KEY,
    RERANK_TEMPLATE,
    SentenceSettings,
    dense_layers,
    sentence_keys,
    sentence_modules,
    sentence_settings,
)
from ....models.spec import ModelSpec
from ....models.tokenizers import gguf_keys
from ....models.tokenizers.files import DEFAULT_TEMPLATE, TokenizerFiles
from ...arrays.lazy import Concatenated, Constant
from ...arrays.views import Rows
from ...source import Source
from ...tensors import Tensor, cast
from .file import Fields, RefusalError

Added = tuple[dict[str, Any], dict[str, Tensor]]  # keys, and f32 tensors

_REMEDY = "export to another format"
_PLACES = ("{query}", "{document}")  # in llama.cpp's template, which only substitutes
_TRIAL = (" A query? ", "\nA document, then another.\n")


def check_classifier(spec: ModelSpec) -> None:
    architecture = spec.family.gguf
    if spec.classifier and not architecture.ranks:
        raise RefusalError(f"llama.cpp has no classifier for {architecture.name}; {_REMEDY}")
    if spec.classifier and spec.classifier.outputs > 1 and Role.CLASSIFIER in architecture.moves:
        raise RefusalError(
            f"llama.cpp takes a {spec.family}'s classifier for one score, and this one has "
            f"{spec.classifier.outputs} labels; {_REMEDY}"
        )
    if spec.classifier and spec.classifier.activation not in ("gelu", "silu", "tanh"):
        raise RefusalError(
            f"llama.cpp has no '{spec.classifier.activation:.80}' for a classifier; {_REMEDY}"
        )


def sentence_model(source: Source, spec: ModelSpec, tokenizer: Fields) -> Added:
    """Return what to add to the file, and warn of all that llama.cpp leaves to its caller."""
    stated = sentence_settings(source.assets, source.metadata, spec, source.path)
    texts = tokenizer[f"{gguf_keys.PREFIX}tokens"][0]
    stated = stated.with_answer_ids(lambda text: texts.index(text) if text in texts else None, spec)
    keys = sentence_keys(source.assets, stated, source.path)
    if stated.ranks:
        own, tensors, found = _reranker(source, spec, stated, _wordpiece_frame(tokenizer))
    else:
        own, tensors, found = _embedder(source, spec, stated)
    if stated.max_seq_length < spec.context:
        side, length = stated.truncation_side, stated.max_seq_length
        found.append(f"cuts texts to {length} tokens at the {side}; cut them for llama.cpp")
    if stated.do_lower_case:
        found.append("lowercases each text; do that for llama.cpp")
    if RERANK_KEY in own:
        others = tokenizer.get(gguf_keys.TEMPLATE_NAMES, [()])[0]
        own[gguf_keys.TEMPLATE_NAMES] = sorted({*others, RERANK_TEMPLATE})
    source.notices.caution(*(f"the model {what}" for what in found))
    return keys | own, tensors


def _refuse_modules(after: list[tuple[str, str]]) -> None:
    for kind, folder in after:
        module = f"{kind} ({folder})"
        raise RefusalError(f"llama.cpp would leave out its module {module:.200}; {_REMEDY}")


def _embedder(
    source: Source, spec: ModelSpec, stated: SentenceSettings
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    """llama.cpp pools an embedding model's output, and normalises it unless told otherwise."""
    modules = sentence_modules(source.assets, source.path)
    after = list(modules.after) if modules else []
    normalizes = bool(after) and after[-1][0] == "Normalize"
    after = after[:-1] if normalizes else after
    keys, tensors, architecture = {}, {}, spec.family.gguf
    if architecture.has_dense_layers and {kind for kind, _ in after} == {"Dense"}:
        layers = dense_layers(source.assets, spec.width, source.path)
        is_plain = all(layer.bias is None and layer.activation == "Identity" for layer in layers)
        if is_plain and len(layers) <= len(DENSE_TENSORS) and len(layers[-1].weight) == spec.width:
            for name, layer in zip(DENSE_TENSORS, layers, strict=False):
                tensors[name] = Tensor(F32, Constant.of(layer.weight))
                stem = f"{architecture.name}.{name.removesuffix('.weight')}_feat"
                keys[f"{stem}_out"], keys[f"{stem}_in"] = layer.weight.shape
            after = []
    _refuse_modules(after)
    found = []
    if not spec.pooling:
        found.append("does not say how to pool its tokens; give llama.cpp --pooling")
    elif not normalizes:
        found.append("does not normalise its vectors; give llama.cpp --embd-normalize -1")
    if stated.message_format:
        found.append("puts each text into its chat template; do that for llama.cpp")
    elif stated.default_prompt:
        found.append(f"puts {stated.default_prompt!r:.80} before each text; do that for llama.cpp")
    if modules and not modules.include_prompt and any(stated.prompts.values()):
        found.append("leaves the prompt out when it pools, and llama.cpp does not")
    if stated.truncate_dim:
        found.append(f"keeps the first {stated.truncate_dim} values of a vector; cut llama.cpp's")
    return keys, tensors, found


def _wordpiece_frame(tokenizer: Fields) -> tuple[str, str] | None:
    """Return the texts of [CLS] and [SEP]. llama-server would omit the last [SEP]."""
    own = {key.removeprefix(gguf_keys.PREFIX): value for key, (value, _) in tokenizer.items()}
    if own["model"] != "bert" or not (own["add_bos_token"] and own["add_sep_token"]):
        return None
    start, end = (own["tokens"][own[gguf_keys.ID_KEYS[role]]] for role in ("bos", "sep"))
    return start, end


def _reranker(
    source: Source, spec: ModelSpec, stated: SentenceSettings, frame: tuple[str, str] | None
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    modules, architecture = sentence_modules(source.assets, source.path), spec.family.gguf
    _refuse_modules([m for m in (modules.after if modules else ()) if m[0] != "LogitScore"])
    if not architecture.ranks:
        return {}, {}, [f"is a reranker, but llama.cpp runs a {spec.family} only to generate text"]
    keys: dict[str, Any] = {}
    tensors, found = {}, []
    if stated.answers:
        keys[f"{architecture.name}.pooling_type"] = POOLING_CODES[RANK]
        keys[f"{architecture.name}.{LABELS_KEY}"] = ["yes", "no"]
        tensors[CLASSIFIER_TENSOR] = _answer_rows(source, spec, stated)
    if stated.message_format:
        keys[RERANK_KEY] = template = _rendered(source, stated, _PLACES)
        for place, text in zip(_PLACES, _TRIAL, strict=True):
            template = template.replace(place, text)
        if template != _rendered(source, stated, _TRIAL):
            found.append("changes the texts in its chat template, and llama.cpp only inserts them")
    elif frame:
        keys[RERANK_KEY] = frame[0] + stated.default_prompt + frame[1].join((*_PLACES, ""))
    elif stated.default_prompt:
        found.append(f"puts {stated.default_prompt!r:.80} before the query; do that for llama.cpp")
    if stated.token_types and spec.token_types > 1:
        found.append(
            "marks a document's tokens with a second token type, which llama.cpp never uses, so "
            "the scores there differ; Reranker gives the model's own"
        )
    if spec.classifier and spec.classifier.outputs > 1:
        found.append(f"has {spec.classifier.outputs} labels, and llama-server reports the first")
    return keys, tensors, found


def _rendered(source: Source, stated: SentenceSettings, pair: tuple[str, str]) -> str:
    from ....models.tokenizers.chat_template import ChatTemplate  # Jinja2 is slow to import

    files = TokenizerFiles(source.assets, source.path)
    template = ChatTemplate(files.chat_templates().get(DEFAULT_TEMPLATE, ""), source.path)
    variables = {
        "add_generation_prompt": False,
        **files.named_tokens(),
        **stated.template_arguments,
    }
    text = template.render(stated.messages(pair, stated.default_prompt), **variables)
    if not all(part.strip() in text for part in pair):
        raise RefusalError(NO_PAIRS)
    return text


def _answer_rows(source: Source, spec: ModelSpec, stated: SentenceSettings) -> Tensor:
    """Return the head's rows for yes and for no. The latter is zeros if the model has no such."""
    head = cast(source.tensors[str(source.binding.name(Role.HEAD))], F32).array
    rows = [Rows(head, range(int(token), int(token) + 1), 0) for token in stated.answers]
    zeros = Constant.of(np.zeros((1, spec.width), np.float32))
    return Tensor(F32, Concatenated((*rows, zeros)[:2], 0))
