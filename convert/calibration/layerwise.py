"""Running a model straight from its source, with one layer in memory at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from ... import native
from ...format.dtypes import Q8_0, Array
from ...format.errors import FormatError
from ...format.lazy import cached_property
from ...format.specs import TensorSpec
from ...loader.packed import Floats, pack
from ...models.binding import Binding
from ...models.roles import Role, Slot
from ...models.sentence import SENTENCE_TENSORS, is_sentence_model
from ...models.values import UnsupportedModelError
from ...native import system
from ...runtime import weights
from ...runtime.network import Network, Rows, runnable
from ...runtime.sentences import SentencePipeline
from ...runtime.text import Text
from ..arrays.lazy import Constant
from ..divergence import Closeness, divergence
from ..running.pipeline import Pipeline
from ..source import Source
from ..tensors import Tensor, as_floats, for_kernels, quantize
from .hessians import Algebra, find_sinks

Windows = Sequence[Array]  # token ids; each window is read without the ones before it
Tensors = Mapping[str, Tensor]  # under the source's names

USE_IMATRIX = "to weight the rounding without running the model, use --imatrix"
_STEP_ROWS = 512  # enough to keep the products at full speed; more only cost page faults
_LOGIT_ROWS = 128  # at a time


@dataclass
class Stream:
    """The hidden rows of some windows, between two layers."""

    rows: Floats  # (tokens, floats); the residual stream comes first in each
    windows: Windows
    context: Any = None  # whatever else the engine gives the layers

    def with_rows(self, rows: Floats) -> "Stream":
        return Stream(rows, self.windows, self.context)


class Step(NamedTuple):
    """Consecutive windows that go through a layer together."""

    windows: range
    rows: slice


class Product(NamedTuple):
    """An input, and the matrices that multiplied it."""

    names: tuple[str, ...]
    expert: int | None
    inputs: Floats  # (rows, columns), in the order of the source's columns; the receiver's own
    tokens: Array | None = None  # for an expert, the rows' numbers within the step


# Takes a step's rows through a layer in place, and adds its products to the list, if there is one.
Layer = Callable[[Stream, Step, list[Product] | None], None]
# Gets a step's products, and a bool for each of its tokens that says if it is an attention sink.
Observer = Callable[[list[Product], Array], object]


class Head(Protocol):
    """Both methods take the last layer's output."""

    def final_norm(self, hidden: Floats) -> Floats: ...
    def logits(self, hidden: Floats) -> Floats: ...


class Layerwise(ABC):
    """An engine: a language model whose tensors are read for each layer, and dropped after it.

    A stage is a layer or, after the last of those, the head.
    """

    algebra = Algebra()
    step_rows = 1  # short windows share a step, up to this many rows
    width: int
    vocabulary: int
    longest_window: int
    embedding: str
    tables: list[str]  # all that are looked up before the first layer
    matrices: list[list[str]]  # by stage: the tensors that it multiplies by

    def __init__(self, source: Source, pipeline: Pipeline) -> None:
        self.source, self.pipeline, self.label = source, pipeline, str(source.path)
        self.text = Text(source.assets, source.metadata, self.label)
        self._held: dict[str, tuple[Tensor, Any]] = {}
        self._held_layer: int | None = None

    @abstractmethod
    def embed(self, tensors: Tensors, windows: Windows) -> Stream: ...

    @abstractmethod
    def layer(self, number: int, tensors: Tensors) -> Layer: ...

    @abstractmethod
    def head(self, tensors: Tensors) -> Head: ...

    @abstractmethod
    def check_memory(self, layer_weights: int, other_bytes: int) -> None:
        """Raise MemoryError unless a layer of this many weights fits beside the rest."""

    @property
    def layers(self) -> int:
        return len(self.matrices) - 1

    @property
    def quick_tensors(self) -> Tensors:
        """The weights to collect statistics with, which need not be quite exact."""
        return self.source.tensors

    def can_resume(self, stream: Stream) -> bool:
        """Whether the stream's rows are all that one layer hands to the next."""
        return True

    def working(self) -> AbstractContextManager[object]:
        """Hold numpy's BLAS to one thread.

        The pipeline's threads share the work out in fixed pieces instead, so the bytes don't
        depend on their number.
        """
        limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
        return limits

    def steps(self, windows: Windows) -> Iterator[Step]:
        count = max(1, self.step_rows // max(map(len, windows)))
        starts = [0, *accumulate(map(len, windows))]
        for first in range(0, len(windows), count):
            stop = min(first + count, len(windows))
            yield Step(range(first, stop), slice(starts[first], starts[stop]))

    def run_stage(
        self, stage: int, tensors: Tensors, stream: Stream, observe: Observer | None = None
    ) -> None:
        """Take the stream through a layer in place. The head only shows its input."""
        if stage == self.layers:
            if observe:
                head, names = self.head(tensors), tuple(self.matrices[stage])
                for step in self.steps(stream.windows):
                    inputs = head.final_norm(stream.rows[step.rows])
                    observe([Product(names, None, inputs)], np.zeros(len(inputs), bool))
            return
        forward = self.layer(stage, tensors)
        for step in self.steps(stream.windows):
            rows, products = stream.rows[step.rows], list[Product]()
            sinks = find_sinks(rows[:, : self.width])
            forward(stream, step, products if observe else None)
            if not math.isfinite(native.max_abs(rows)):
                raise self.not_finite(f"layer {stage}")
            if observe:  # the layer that makes a sink counts too
                observe(products, sinks | find_sinks(rows[:, : self.width]))

    def run(self, tensors: Tensors, windows: Windows, title: str) -> Floats:
        """Return the last layer's output."""
        stream = self.embed(tensors, windows)
        with self.pipeline.progress(title, self.layers) as advance:
            for layer in range(self.layers):
                self.run_stage(layer, tensors, stream)
                advance(1)
        self.release()
        return stream.rows

    def compare(
        self,
        windows: Windows,
        original: Head,
        expected: Floats,
        others: Sequence[tuple[Head, Floats]],
        advance: Callable[[float], object] = lambda _: None,
    ) -> list[Closeness]:
        """Compare the last layer's outputs for some windows, each through its own head."""
        return closeness(original, expected, others, advance)

    def release(self) -> None:
        """Drop the weights of the layer that ran last."""
        self._held = {}

    def held(self, layer: int, tensors: Tensors) -> dict[str, tuple[Tensor, Any]]:
        """Return the loaded weights that this layer's last run shares with the next."""
        held = self._held.items() if layer == self._held_layer else ()
        self._held = {name: pair for name, pair in held if pair[0] == tensors[name]}
        self._held_layer = layer
        return self._held

    def read_floats(self, name: str, tensor: Tensor) -> Array:
        """Return f32, f16 or bf16, in the shape that the model has."""
        values = self.pipeline.read(name, for_kernels(as_floats(tensor)).array)
        if not math.isfinite(native.max_abs(values)):
            raise FormatError(
                f"{self.label}: tensor '{self.source.given_name(name)}' holds NaN or infinity, so "
                "the model's activations are not finite; start from a sound copy of the model"
            )
        return values

    def not_finite(self, place: str) -> FormatError:
        return FormatError(
            f"{self.label}: the activations of {place} are not finite, so it cannot be calibrated; "
            f"start from a sound copy of the model, or, {USE_IMATRIX}"
        )

    def not_a_decoder(self, kind: object) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"cannot calibrate {self.label} in torch: a {kind} model does not predict text; leave "
            f"out --engine torch, or, {USE_IMATRIX}"
        )


def check_fits(needed: int, available: int, place: str, remedy: str) -> None:
    if needed > available:
        raise MemoryError(
            f"calibration needs {needed:,} bytes of {place}, and {available:,} are available; "
            f"{remedy}, or, {USE_IMATRIX}"
        )


def matrices_of(binding: Binding) -> list[list[str]]:
    """Name the matrices of each layer that runs, and last the head."""
    stages: list[list[str]] = [[] for _ in binding.spec.layers]
    for slot, name in binding.names.items():
        if slot.layer is not None and _kind(binding, slot) == "matrix":
            stages[slot.layer].append(name)
    return [*stages, [str(binding.name(Role.HEAD))]]


def tables_of(binding: Binding) -> list[str]:
    outside = (slot for slot in binding.names if slot.layer is None and not slot.bias)
    return [binding.names[slot] for slot in outside if binding.spec.weight(slot).kind == "table"]


def _kind(binding: Binding, slot: Slot) -> str | None:
    """Return "matrix" or "table" for a weight that is run and may be quantised."""
    if slot.bias or (slot.layer or 0) >= len(binding.spec.layers):
        return None
    weight = binding.spec.weight(slot)
    return weight.kind if weight.is_quantizable else None


class _Loaded(dict[str, weights.Tensor]):
    """Reads each tensor when the runtime first asks for it."""

    def __init__(
        self, model: Layerwise, tensors: Tensors, held: dict[str, tuple[Tensor, Any]]
    ) -> None:
        self._model, self._tensors, self._held = model, tensors, held

    def __missing__(self, name: str) -> weights.Tensor:
        if name not in self._held:
            tensor = self._tensors[name]
            self._held[name] = tensor, self._read(name, tensor)
        loaded: weights.Tensor = self._held[name][1]
        return loaded

    def _read(self, name: str, tensor: Tensor) -> weights.Tensor:
        if not (tensor.dtype.has_blocks and tensor.dtype.multipliable):
            return self._model.read_floats(name, tensor)
        is_stack = len(tensor.shape) > 2
        spec = TensorSpec(
            tensor.dtype, tensor.shape, transposed=tensor.transposed, stacked=is_stack
        )
        return pack(spec, self._model.pipeline.read(name, tensor.array))


class OnRuntime(Layerwise):
    """Raises UnsupportedModelError, with the remedies, if the runtime cannot run the source."""

    step_rows = _STEP_ROWS

    def __init__(self, source: Source, pipeline: Pipeline) -> None:
        super().__init__(source, pipeline)
        try:
            self.binding = runnable(source.binding, self.label)
        except UnsupportedModelError as error:
            in_torch = "to run it in transformers, add --engine torch; "
            remedies = in_torch * (source.bound is not None or "config.json" in source.assets)
            raise UnsupportedModelError(
                f"cannot calibrate {error}; {remedies}{USE_IMATRIX}"
            ) from None
        self.spec = spec = self.binding.spec
        self.width, self.vocabulary = spec.width, spec.vocabulary
        self.longest_window = self.network({}).short_length
        self.embedding = str(self.binding.name(Role.EMBEDDING))
        self.tables, self.matrices = tables_of(self.binding), matrices_of(self.binding)

    @cached_property
    def quick_tensors(self) -> Tensors:
        """The model in q8_0, whose activations are nearly the same and several times as cheap."""
        tensors = {name: self.source.tensors[name] for name in self.binding.names.values()}
        for slot, name in self.binding.names.items():
            tensors[name] = tensor = as_floats(tensors[name])
            transpose = self.binding.naming.is_transposed(slot)
            if _kind(self.binding, slot) and tensor.shape[1:]:
                inputs = tensor.shape[-2 if transpose else -1]
                if inputs % Q8_0.block_elements == 0:
                    tensors[name] = quantize(tensor, Q8_0, transpose=transpose)
        return tensors

    def network(self, loaded: weights.Tensors) -> Network:
        threads = self.pipeline.local_threads
        return Network(self.binding, loaded, self.label, threads=threads, fma=True)

    def embed(self, tensors: Tensors, windows: Windows) -> Stream:
        # A table can take gigabytes, so the network gets one of only the rows that the text uses.
        used, ids = np.unique(np.concatenate(windows), return_inverse=True)
        tables = {}
        for name in self.tables:
            if self.source.roles.slots[name].role not in (Role.POSITIONS, Role.TOKEN_TYPES):
                floats = for_kernels(as_floats(tensors[name]))
                rows = self.pipeline.read_rows(name, floats.array, used.tolist())
                tables[name] = Tensor(floats.dtype, Constant.of(rows))
        network = self.network(_Loaded(self, {**tensors, **tables}, {}))
        hidden = np.empty((len(ids), network.row_width), np.float32)
        padding = next(iter(np.flatnonzero(used == network.padding)), -1)  # as renumbered
        for step in self.steps(windows):
            hidden[step.rows] = network.embed(
                ids[step.rows],
                _texts(windows, step),
                self._token_types(windows, step),
                int(padding),
            )
        return Stream(hidden, windows)

    def _token_types(self, windows: Windows, step: Step) -> Array | None:
        return None

    def layer(self, number: int, tensors: Tensors) -> Layer:
        network = self.network(_Loaded(self, tensors, self.held(number, tensors)))

        def note(
            products: list[Product],
            slots: tuple[Slot, ...],
            expert: int | None,
            inputs: Floats,
            tokens: Array | None,
        ) -> None:
            names = tuple(self.binding.names[slot] for slot in slots)
            products.append(Product(names, expert, inputs, tokens))

        def forward(stream: Stream, step: Step, products: list[Product] | None) -> None:
            hook = None if products is None else partial(note, products)
            texts, layers = _texts(stream.windows, step), range(number, number + 1)
            network.run(stream.rows[step.rows], texts, layers=layers, hook=hook)

        return forward

    def head(self, tensors: Tensors) -> Head:
        self.release()
        return self.network(_Loaded(self, tensors, {}))

    def check_memory(self, layer_weights: int, other_bytes: int) -> None:
        in_q8_0 = layer_weights // Q8_0.block_elements * Q8_0.block_bytes
        check_fits(in_q8_0 + other_bytes, system.available_memory(), "memory", "free some")


class _Pooling(Network):
    """The head of an embedder or a reranker."""

    pipeline: SentencePipeline


class OnSentences(OnRuntime):
    """An embedder or a reranker. Each window is a whole text, or a whole pair."""

    def __init__(self, source: Source, pipeline: Pipeline) -> None:
        super().__init__(source, pipeline)
        self.matrices[-1] = []  # no product with a head is run
        self.sentences = self._sentences(source.tensors)
        self.longest_window = min(self.longest_window, self.sentences.settings.max_seq_length)

    def _sentences(self, tensors: Tensors) -> SentencePipeline:
        loaded, source = _Loaded(self, tensors, {}), self.source
        loaded.update({name: loaded[name] for name in SENTENCE_TENSORS if name in tensors})
        return SentencePipeline(self.binding, loaded, source.assets, source.metadata, self.label)

    @cached_property
    def _separator(self) -> int | None:
        """The token after which a pair's tokens have the second type."""
        if not self.sentences.settings.token_types:
            return None
        ids, types = next(self.sentences.text.pairs("a", ["a"]))
        return (
            ids[types.index(1) - 1] if types and 1 in types and self.spec.token_types > 1 else None
        )

    def _token_types(self, windows: Windows, step: Step) -> Array | None:
        if self._separator is None:
            return None
        marks = [windows[number] == self._separator for number in step.windows]
        return np.asarray(np.concatenate([np.cumsum(each) > each for each in marks]), np.int64)

    def head(self, tensors: Tensors) -> Head:
        self.release()
        head = _Pooling(self.binding, _Loaded(self, tensors, {}), self.label, threads=1)
        head.pipeline = self._sentences(tensors)
        return head

    def compare(
        self,
        windows: Windows,
        original: Head,
        expected: Floats,
        others: Sequence[tuple[Head, Floats]],
        advance: Callable[[float], object] = lambda _: None,
    ) -> list[Closeness]:
        ends, ranks = np.cumsum(list(map(len, windows)))[:-1], self.sentences.settings.ranks

        def outputs(head: Head, hidden: Floats) -> tuple[Array, Floats]:
            assert isinstance(head, _Pooling)
            pooled = head.pipeline.pool(np.split(head.final_norm(hidden), ends))
            finished = head.pipeline.finish(pooled.copy())
            vectors = (pooled if ranks else finished).astype(np.float64)
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300), finished

        (wanted, scores), found = outputs(original, expected), []
        for vectors, own in starmap(outputs, others):
            cosine = min(float(np.mean(np.sum(vectors * wanted, 1))), 1.0)
            error = float(np.abs(own - scores).mean()) if ranks else None
            found.append(Closeness(len(expected), math.nan, math.nan, cosine, error))
            advance(1 / len(others))
        return found


def on_runtime(source: Source, pipeline: Pipeline) -> OnRuntime:
    model = OnRuntime(source, pipeline)
    if is_sentence_model(source.assets, source.metadata, model.spec, model.label):
        return OnSentences(source, pipeline)
    return model


def _texts(windows: Windows, step: Step) -> list[Rows]:
    return [Rows(len(windows[number])) for number in step.windows]


def closeness(
    original: Head,
    expected: Floats,
    others: Sequence[tuple[Head, Floats]],
    advance: Callable[[float], object] = lambda _: None,
) -> list[Closeness]:
    """Compare the last layer's outputs, each through its own head. `advance` gets 1 in all."""
    tokens = len(expected)
    sums = np.zeros((len(others), 2))
    for start in range(0, tokens, _LOGIT_ROWS):
        rows = slice(start, start + _LOGIT_ROWS)
        logits = original.logits(expected[rows])
        for total, (head, hidden) in zip(sums, others, strict=True):
            found = divergence(logits, head.logits(hidden[rows]))
            total += found.kl.sum(), found.agrees.sum()
            advance(len(logits) / tokens / len(others))
    return [Closeness(tokens, kl, agreed) for kl, agreed in (sums / tokens).tolist()]
