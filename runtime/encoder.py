"""A sentence-embedding model, ready to run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Self

import numpy as np

from ..format.container import StrPath
from ..format.errors import FormatError
from ..loader.opening import Options
from ..loader.packed import Floats
from ..models.values import UnsupportedModelError
from .network import Network, Rows, checked_threads, label_of, open_bound
from .sentences import SentencePipeline


class Encoder:
    """Runs a BERT model where it is mapped. One Encoder serves all threads and forks.

    `threads` and `layout` are as for Decoder. `width` is the length of a vector, and `max_length`
    the number of tokens to which each text is cut.
    """

    def __init__(self, path: StrPath, *, threads: int | None = None, layout: str = "auto") -> None:
        label, threads = label_of(path), checked_threads(threads)
        with ExitStack() as opened:
            _, model, binding = open_bound(path, Options(layout), opened)
            self._model = model
            if binding.spec.family.causal:
                raise UnsupportedModelError(
                    f"{label}: Encoder runs BERT models, and this is a {binding.spec.family}; "
                    "use Decoder"
                )
            self._network = Network(binding, model, label, threads=threads)
            self._network.check()
            self._pipeline = SentencePipeline(model.assets, model.metadata, binding, label)
            self._opened = opened.pop_all()
        self.width: int = self._pipeline.width
        self.max_length: int = self._pipeline.max_length

    def embed(self, texts: Iterable[str]) -> Floats:
        """Return float32 (len(texts), width). A text's vector does not depend on the others."""
        if isinstance(texts, str | bytes):
            raise TypeError("embed takes a list of texts; for one, pass [text]")
        texts = list(texts)
        vectors, done = np.empty((len(texts), self.width), np.float32), 0
        for batch in self._batches(texts):
            vectors[done : done + len(batch)] = self._embed_tokens(batch)
            done += len(batch)
        return vectors

    def close(self) -> None:
        """Stop reading ahead, and let go of the file once this object is dropped."""
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Encoder '{self._network.label}': width {self.width}, {self._model.dtype}>"

    def _batches(self, texts: list[str]) -> Iterator[list[list[int]]]:
        """Group the texts' tokens into steps. There is no padding, so lengths need not match."""
        batch: list[list[int]] = []
        rows = 0
        for tokens in map(self._pipeline.tokens, texts):
            if batch and rows + len(tokens) > self._network.step_rows:
                yield batch
                batch, rows = [], 0
            batch.append(tokens)
            rows += len(tokens)
        if batch:
            yield batch

    def _embed_tokens(self, batch: list[list[int]]) -> Floats:
        network = self._network
        if not all(batch):
            raise ValueError("a text gives no tokens, so it has no vector; leave it out")
        ids = np.fromiter(chain.from_iterable(batch), np.int64)
        lengths = [len(tokens) for tokens in batch]
        if ids.max() >= network.spec.vocabulary or max(lengths) > network.context_length:
            raise FormatError(
                f"{network.label}: its tokenizer does not fit its embeddings; convert the model "
                "with its own tokenizer"
            )
        texts = [Rows(length) for length in lengths]
        hidden = network.embed(ids, texts)
        network.run(hidden, texts)
        network.check_finite(hidden)
        vectors = self._pipeline.finish(np.split(hidden, np.cumsum(lengths[:-1], dtype=int)))
        network.check_finite(vectors)
        return vectors
