"""What a sentence-transformers model does before and after its transformer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..format.errors import listed
from ..loader.packed import Floats, kernel_matrix
from ..models.binding import Binding
from ..models.gguf_metadata import ARCHITECTURE_KEY, CLASSIFIER_TENSOR
from ..models.moves import undoing
from ..models.roles import Role, Slot
from ..models.sentence import (
    NO_PAIRS,
    SentenceSettings,
    dense_layer,
    module_config,
    module_tensors,
    sentence_files,
    sentence_modules,
    sentence_settings,
)
from ..models.tokenizers.files import TokenizerFiles, stated_ids
from ..models.tokenizers.from_gguf import special_token_ids
from ..models.values import UnsupportedModelError
from ..native import runtime as kernels
from .text import Text
from .weights import Tensors, Weights, as_floats, rows_of

if TYPE_CHECKING:
    from tokenizers import Encoding

Step = Callable[[Floats], Floats]  # from (texts, width) to (texts, another width)


class Tokens(NamedTuple):
    """One text, or one pair, as the model reads it."""

    ids: list[int]
    types: list[int] | None = None


def _weighted_mean(rows: Floats, first: int) -> Any:
    weights = np.arange(first + 1, first + len(rows) + 1, dtype=np.float32)
    return (rows * weights[:, np.newaxis]).sum(0) / np.float32(weights.sum(dtype=np.float64))


def _tanh(x: Floats) -> Floats:
    kernels.soft_cap(x, 1.0)
    return x


def _silu(x: Floats) -> Floats:
    half = np.multiply(x, 0.5, dtype=np.float32)
    return np.asarray(half * (_tanh(half.copy()) + 1), np.float32)


def _gelu(x: Floats) -> Floats:
    erfs = np.reshape([math.erf(value / math.sqrt(2)) for value in x.ravel().tolist()], x.shape)
    return np.asarray(x * (1 + erfs) / 2, np.float32)


def _normalize(vectors: Floats) -> Floats:
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(1, keepdims=True))
    normalized: Floats = (vectors / np.maximum(norms, _LEAST_NORM)).astype(np.float32)
    return normalized


# Each gets a text's rows from a first position on. numpy adds whole rows in order, so these sums
# are the same on every CPU.
_POOLINGS: dict[str, Callable[[Floats, int], Any]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / np.float32(len(rows)),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / np.sqrt(np.float32(len(rows))),
    "weightedmean": _weighted_mean,
}
# By their class in torch, or their name in a config, in lower case. They may work in place.
_ACTIVATIONS: dict[str, Step] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": _tanh,
    "gelu": _gelu,
    "silu": _silu,
}
_LEAST_NORM = 1e-12  # torch's, so that a vector of zeros stays one
_NORM_EPSILON = 1e-5  # torch's, in a LayerNorm module
# Tokenising takes about 200 bytes a character, so only the start of a long text is looked at.
_CHARACTERS_A_TOKEN = 6  # a little over the usual
_TOKENS_NEAR_A_CUT = 128  # those that may change if a text is cut: a whole word of WordPiece's
_FILLERS = ("0", "1 2 3 4")  # texts that end in different tokens


class SentenceText(Text):
    """Turns texts, and pairs of them, into tokens that fit the model."""

    def __init__(
        self,
        assets: Mapping[str, bytes],
        metadata: Mapping[str, Any],
        label: str,
        stated: SentenceSettings,
    ) -> None:
        super().__init__(assets, metadata, label, lowercases=stated.do_lower_case)
        self._stated = stated

    def prompt(self, name: str | None) -> str:
        """Every embedder takes "query" and "document", which may add nothing."""
        if name is None:
            return self._stated.default_prompt
        prompts = {"query": "", "document": "", **self._stated.prompts}
        if not isinstance(name, str) or name not in prompts:
            raise ValueError(f"the model has no prompt called {name!r:.80}, only {listed(prompts)}")
        return prompts[name]

    def singles(self, texts: Sequence[str], prompt: str) -> Iterator[Tokens]:
        length, side = self._stated.max_seq_length, self._stated.truncation_side
        if self._stated.message_format:
            return self._chats([[text] for text in texts], prompt)
        return (Tokens(self.truncated_tokens(prompt + text, length, side)) for text in texts)

    def pairs(self, query: str, documents: Sequence[str]) -> Iterator[Tokens]:
        """The longer text is cut first. If both must be, it keeps the odd token."""
        prompt, side = self._stated.default_prompt, self._stated.truncation_side
        if self._stated.message_format:
            yield from self._chats([[query, document] for document in documents], prompt)
            return
        room = max(0, self._stated.max_seq_length - self.tokenizer.num_special_tokens_to_add(True))
        asked = len(self._encode(prompt + query, add_special_tokens=False))
        queries: dict[int, Encoding] = {}  # by the length that it is cut to
        for text in documents:
            document = self._part(text, max(room, asked))
            given = len(document)
            share = room - room // 2 if asked > given else room // 2
            kept = min(asked, max(room - given, share))
            if kept not in queries:
                queries[kept] = self._part(prompt + query, kept)
                queries[kept].truncate(kept, direction=side)
            document.truncate(room - kept, direction=side)
            both = self.tokenizer.post_process(queries[kept], document)
            yield Tokens(both.ids, both.type_ids if self._stated.token_types else None)

    def prompt_length(self, prompt: str) -> int:
        """Count the tokens at a text's start that are the prompt's."""
        if not prompt or self._stated.message_format:
            return 0
        ids = next(self.singles([""], prompt)).ids
        return len(ids) - (not self.detokenize(ids[-1:], skip_special_tokens=True))

    def check_pairs(self) -> None:
        pairs = [(_FILLERS[0],) * 2, _FILLERS, _FILLERS[::-1]]
        if self._stated.message_format:
            first, *others = (self._chat(pair, "") for pair in pairs)
            if first in others:
                raise UnsupportedModelError(f"{self._label}: {NO_PAIRS}")

    def _part(self, text: str, tokens: int) -> "Encoding":
        """Tokenise the side of a text that is kept, at least as far as `tokens` are certain."""
        characters = (tokens + _TOKENS_NEAR_A_CUT) * _CHARACTERS_A_TOKEN
        while True:
            is_start = self._stated.truncation_side == "right"
            part = text[:characters] if is_start else text[-characters:]
            encoding = self._encode(part, add_special_tokens=False)
            if len(part) == len(text) or len(encoding) >= tokens + _TOKENS_NEAR_A_CUT:
                return encoding
            characters *= 2

    def _chat(self, texts: Sequence[str], prompt: str) -> str:
        arguments = {"add_generation_prompt": False, **self._stated.template_arguments}
        return self.render_chat(self._stated.messages(texts, prompt), arguments=arguments)

    def _chats(self, chats: list[list[str]], prompt: str) -> Iterator[Tokens]:
        """A chat that is cut still ends as the template does, since the model answers there."""
        length, ending = self._stated.max_seq_length, None
        for texts in chats:
            encoding = self._part(self._chat(texts, prompt), length)
            encoding.truncate(length, direction=self._stated.truncation_side)
            ids = encoding.ids
            if len(ids) == length:
                ending = self._ending(len(texts), prompt)[-length:] if ending is None else ending
                ids[length - len(ending) :] = ending
            yield Tokens(ids)

    def _ending(self, texts: int, prompt: str) -> list[int]:
        chats = (self._chat([filler] * texts, prompt) for filler in _FILLERS)
        first, second = (self.tokenize(chat, add_special_tokens=False)[::-1] for chat in chats)
        alike = takewhile(lambda ids: ids[0] == ids[1], zip(first, second, strict=False))
        ending = [token for token, _ in alike][::-1]
        return ending if len(ending) < min(len(first), len(second)) else []


class SentencePipeline:
    """Without sentence-transformers' files, it takes the mean of the tokens, as that library does.

    A model from GGUF has those files made from its metadata. A reranker's vector is its scores.
    """

    def __init__(
        self,
        binding: Binding,
        tensors: Tensors,
        assets: Mapping[str, bytes],
        metadata: Mapping[str, Any],
        label: str,
    ) -> None:
        spec = binding.spec
        if ARCHITECTURE_KEY in metadata and binding.naming.kind == "gguf":
            made = sentence_files(spec, metadata, tensors, lambda name: as_floats(tensors[name]))
            assets = {**made, **assets}
        self._assets, self._label, self._tensors = assets, label, tensors
        self._weights = Weights(binding, tensors, label, fma=False)
        self.settings = stated = sentence_settings(assets, metadata, spec, label)
        self.text = SentenceText(assets, metadata, label, stated)
        modules = sentence_modules(assets, label)
        self.pools_prompt = not modules or modules.include_prompt
        self.pooling = (modules.pooling if modules else "mean") or "lasttoken"
        self.width, self._steps = spec.width, list[Step]()
        self._padding: list[int] = []  # tokens that a classifier skips at a text's end
        if spec.classifier:
            self.pooling = spec.classifier.pooling
            self._add_classifier(spec.classifier.activation)
            if self.pooling == "lasttoken":
                ids = TokenizerFiles(assets, label).config or special_token_ids(metadata)
                self._padding = stated_ids(ids, "pad")
        elif stated.answers:
            self.pooling = "lasttoken"
            self._add_answers()
        elif modules and not modules.pooling:
            raise self._unsupported("vectors of single tokens, and the model has no pooling")
        self._poolings = [self._known("pooling", p, _POOLINGS) for p in self.pooling.split("+")]
        self.width *= len(self._poolings)
        builders = {"Dense": self._add_dense, "LayerNorm": self._add_norm}
        builders |= {"Normalize": self._add_normalizing}
        for kind, folder in modules.after if modules else ():
            if kind != "LogitScore" or not stated.answers:
                self._known("module", kind, builders)(folder)
        self.width = min(self.width, stated.truncate_dim or self.width)

    def pooled_length(self, ids: list[int]) -> int:
        """Count a text's tokens up to the last that is pooled."""
        length = len(ids)
        while length > 1 and ids[length - 1] in self._padding:
            length -= 1
        return length

    def pool(self, texts: Sequence[Floats], first: int = 0) -> Floats:
        """Make one row of each text's rows, the first of which is at position `first`."""
        pooled = [[pool(rows, first) for pool in self._poolings] for rows in texts]
        return np.array(pooled, np.float32).reshape(len(texts), -1)

    def finish(self, vectors: Floats) -> Floats:
        """Take pooled rows through the later modules, which may overwrite them."""
        for step in self._steps:
            vectors = step(vectors)
        return np.ascontiguousarray(vectors[:, : self.width])

    def _known(self, what: str, name: object, table: Mapping[str, Any]) -> Any:
        if name not in table:
            raise self._unsupported(f"the {what} '{name!s:.60}', only {', '.join(table)}")
        return table[str(name)]

    def _unsupported(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._label}: the runtime does not have {what}; use sentence-transformers"
        )

    def _add_product(self, weight: Floats, bias: Floats | None, activation: str) -> None:
        matrix = kernel_matrix(np.ascontiguousarray(weight))
        linear = kernels.Linear(matrix, None if bias is None else bias.tobytes())
        self.width = len(weight)
        self._steps.append(partial(_project, kernels.Projection((linear,)), self.width))
        self._steps.append(self._known("activation", activation.lower(), _ACTIVATIONS))

    def _add_module(self, role: Role, activation: str) -> None:
        binding = self._weights.binding
        if name := binding.name(role):
            weight = np.atleast_2d(as_floats(self._tensors[name]))
            for move in undoing(binding.naming.moves(binding.spec, Slot(role))):
                weight = move.apply(weight)
            bias = binding.name(role, bias=True)
            self._add_product(weight, as_floats(self._tensors[bias]) if bias else None, activation)

    def _add_classifier(self, activation: str) -> None:
        self._add_module(Role.POOLER, activation)
        if norm := self._weights.norm(Role.POOLER_NORM):
            self._steps.append(partial(_apply_norm, norm))
        self._add_module(Role.CLASSIFIER, "identity")

    def _add_answers(self) -> None:
        """A GGUF file has the answers' rows apart, and more exactly than its head may."""
        spec, head = self._weights.binding.spec, self._weights.tensor(Role.HEAD)
        if head is None or spec.logit_cap:
            raise self._unsupported(f"scores from the logits of a {spec.family}")
        ids = self.settings.with_answer_ids(lambda t: self.text.tokenizer.token_to_id(t), spec)
        rows = rows_of(head, np.array(ids.answers))
        if (own := self._tensors.get(CLASSIFIER_TENSOR)) is not None and own.shape == rows.shape:
            rows = as_floats(own)
        difference = rows[:1] - rows[1:].sum(0)
        self._add_product(difference / np.float32(spec.logit_divisor), None, "identity")

    def _add_dense(self, folder: str) -> None:
        self._add_product(*dense_layer(self._assets, folder, self.width, self._label))

    def _add_norm(self, folder: str) -> None:
        shapes = {f"norm.{name}": [self.width] for name in ("weight", "bias")}
        kind = f"a norm of {self.width} features"
        weight, bias = module_tensors(self._assets, folder, kind, shapes, self._label)
        norm = kernels.Norm(weight.tobytes(), bias.tobytes(), _NORM_EPSILON, centered=True)
        self._steps.append(partial(_apply_norm, norm))

    def _add_normalizing(self, folder: str) -> None:
        module_config(self._assets, folder, self._label)
        self._steps.append(_normalize)


def _project(projection: kernels.Projection, width: int, x: Floats) -> Floats:
    out = np.empty((len(x), width), np.float32)
    kernels.project_rows(projection, x, out, 1)
    return out


def _apply_norm(norm: kernels.Norm, x: Floats) -> Floats:
    kernels.normalize_rows(norm, x, 1)
    return x
