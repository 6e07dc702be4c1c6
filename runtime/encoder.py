"""Embedders and rerankers, ready to run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Self

import numpy as np

from ..format.container import StrPath
from ..format.errors import FormatError
from ..loader.opening import Options
from ..loader.packed import Floats
from ..models.ops.attention import Attention
from ..models.values import UnsupportedModelError
from .network import Network, Rows, checked_threads, label_of, open_bound
from .sentences import SentencePipeline, Tokens


class _SentenceModel:
    """A transformer that reads whole texts, and what makes a vector of each one's rows."""

    def __init__(self, path: StrPath, *, threads: int | None = None, layout: str = "auto") -> None:
        label, threads = label_of(path), checked_threads(threads)
        with ExitStack() as opened:
            _, model, binding = open_bound(path, Options(layout), opened)
            self._model = model
            self._network = Network(binding, model, label, threads=threads)
            self._pipeline = SentencePipeline(binding, model, model.assets, model.metadata, label)
            self._check_kind()
            self._network.check()
            self._opened = opened.pop_all()
        self.max_length: int = self._pipeline.settings.max_seq_length
        spec = binding.spec
        # Once positions have been added to the rows, such layers do not mind the rows' order.
        self._is_orderless = not spec.family.causal and not any(
            op.rope or op.window for op in spec.ops(Attention).values()
        )

    def _check_kind(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Stop reading ahead, and let go of the file once this object is dropped."""
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _vectors(self, texts: Iterable[Tokens], count: int, first: int = 0) -> Floats:
        """The tokens before position `first` are not pooled."""
        vectors, done = np.empty((count, self._pipeline.width), np.float32), 0
        for batch in self._batches(texts):
            vectors[done : done + len(batch)] = self._run(batch, first)
            done += len(batch)
        return vectors

    def _batches(self, texts: Iterable[Tokens]) -> Iterator[list[Tokens]]:
        """Group the texts into steps. There is no padding, so lengths need not match."""
        batch: list[Tokens] = []
        rows = 0
        for tokens in texts:
            is_full = rows + len(tokens.ids) > self._network.step_rows
            if batch and (is_full or self._is_long(tokens) != self._is_long(batch[0])):
                yield batch
                batch, rows = [], 0
            batch.append(tokens)
            rows += len(tokens.ids)
        if batch:
            yield batch

    def _is_long(self, tokens: Tokens) -> bool:
        """Whether LongRoPE, if the model has it, turns at its other frequencies."""
        return len(tokens.ids) > self._network.short_length

    def _run(self, batch: list[Tokens], first: int) -> Floats:
        network, pipeline = self._network, self._pipeline
        lengths = np.array([len(tokens.ids) for tokens in batch])
        if lengths.min() <= first:
            what = "adds no tokens to the prompt" if first else "gives no tokens"
            raise ValueError(f"a text {what}, so the model has nothing to read; leave it out")
        ids = np.fromiter(chain.from_iterable(tokens.ids for tokens in batch), np.int64)
        types = np.fromiter(chain.from_iterable(tokens.types or () for tokens in batch), np.int64)
        is_too_long = lengths.max() > self.max_length  # its special tokens alone are
        if (
            ids.max() >= network.spec.vocabulary
            or types.max(initial=-1) >= network.spec.token_types
            or (is_too_long and lengths.max() > network.context_length)
        ):
            raise FormatError(
                f"{network.label}: its tokenizer does not fit its embeddings; convert the model "
                "with its own tokenizer"
            )
        hidden = network.embed(ids, map(Rows, lengths.tolist()), types if len(types) else None)

        # The last layer finishes only each text's last rows, so a row wanted alone goes there.
        kept, ends = lengths - first, np.cumsum(lengths)
        unpooled = np.array([len(t.ids) - pipeline.pooled_length(t.ids) for t in batch])
        if pipeline.pooling == "cls" and self._is_orderless:
            wanted, last = ends - kept, ends - 1
            hidden[wanted], hidden[last] = hidden[last], hidden[wanted]
            kept[:] = 1
        elif pipeline.pooling == "lasttoken":
            kept = unpooled + 1
        texts = [Rows(n, None, n - k) for n, k in zip(lengths.tolist(), kept.tolist(), strict=True)]
        network.run(hidden, texts, long=self._is_long(batch[0]))
        rows = network.final_norm(hidden[-kept.sum() :])
        network.check_finite(rows)
        spans = zip(np.cumsum(kept) - kept, kept - unpooled, strict=True)
        pooled = pipeline.pool([rows[start : start + count] for start, count in spans], first)
        vectors = pipeline.finish(pooled)
        network.check_finite(vectors)
        return vectors


class Encoder(_SentenceModel):
    """Runs an embedding model where it is mapped. One Encoder serves all threads and forks.

    `threads` and `layout` are as for Decoder. `width` is the length of a vector, and `max_length`
    the number of tokens to which each text is cut.
    """

    def __init__(self, path: StrPath, *, threads: int | None = None, layout: str = "auto") -> None:
        super().__init__(path, threads=threads, layout=layout)
        self.width: int = self._pipeline.width

    def _check_kind(self) -> None:
        spec, label = self._network.spec, self._network.label
        if self._pipeline.settings.ranks:
            raise UnsupportedModelError(f"{label}: it gives scores, not vectors; use Reranker")
        if spec.family.causal and not spec.pooling:
            raise UnsupportedModelError(
                f"{label}: this {spec.family} does not say how to pool its tokens into a vector; "
                "use Decoder, or convert an embedder's whole folder, with its modules.json"
            )

    def embed(self, texts: Iterable[str], *, prompt_name: str | None = None) -> Floats:
        """Return float32 (len(texts), width). A text's vector does not depend on the others.

        `prompt_name` chooses one of the model's prompts, such as "query", in place of its default.
        """
        texts, text = _checked(texts, "embed"), self._pipeline.text
        prompt = text.prompt(prompt_name)
        first = 0 if self._pipeline.pools_prompt else text.prompt_length(prompt)
        return self._vectors(text.singles(texts, prompt), len(texts), first)

    def __repr__(self) -> str:
        return f"<Encoder '{self._network.label}': width {self.width}, {self._model.dtype}>"


class Reranker(_SentenceModel):
    """Runs a cross-encoder where it is mapped. One Reranker serves all threads and forks.

    `threads` and `layout` are as for Decoder. `max_length` is the number of tokens to which a query
    and a document are cut together.
    """

    def _check_kind(self) -> None:
        spec, label, pipeline = self._network.spec, self._network.label, self._pipeline
        if not pipeline.settings.ranks:
            remedy = "use Encoder"
            if spec.family.causal and not spec.pooling:
                remedy = (
                    "if it was trained to answer yes or no, convert it with a --chat-template for "
                    "messages of the roles 'query' and 'document'"
                )
            raise UnsupportedModelError(
                f"{label}: this {spec.family} has no head that scores a pair of texts; {remedy}"
            )
        if pipeline.width != 1:
            raise UnsupportedModelError(
                f"{label}: its head gives {pipeline.width} values for a pair, which are not one "
                "score; run it in transformers, with load_model"
            )
        pipeline.text.check_pairs()

    def score(self, query: str, documents: Iterable[str]) -> Floats:
        """Return float32 (len(documents),), before any sigmoid. Higher is more relevant.

        A document's score does not depend on the others.
        """
        if not isinstance(query, str):
            raise TypeError(f"the query must be a str, not {type(query).__name__}")
        documents = _checked(documents, "score")
        return self._vectors(self._pipeline.text.pairs(query, documents), len(documents)).ravel()

    def __repr__(self) -> str:
        return f"<Reranker '{self._network.label}': {self._model.dtype}>"


def _checked(texts: Iterable[str], method: str) -> Sequence[str]:
    if isinstance(texts, str | bytes):
        raise TypeError(f"{method} takes a list of texts; for one, pass [text]")
    texts = list(texts)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"each text must be a str, not {type(text).__name__}")
    return texts
