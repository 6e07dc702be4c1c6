"""The forward pass of any family, over rows from one text or from several."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from .. import native
from ..format.container import StrPath
from ..format.dtypes import Array
from ..format.errors import FormatError, printable
from ..format.lazy import cached_property
from ..loader.experts.cache import ExpertCache
from ..loader.model import Model
from ..loader.opening import Options, open_model
from ..loader.packed import Floats
from ..loader.variants.copies import as_container
from ..models.binding import Binding, recognise, stated_family
from ..models.family import Family
from ..models.ops import Pages
from ..models.ops.mixture import Mixture
from ..models.roles import Role, Slot
from ..models.values import UnsupportedModelError
from ..native import runtime as kernels
from .state import State, StateLayout
from .weights import (
    Inputs,
    MappedExperts,
    PagedExperts,
    Tensor,
    Tensors,
    Weights,
    as_floats,
    original_shape,
    rows_of,
)

# Gets a product's input: the matrices' slots, their expert, float32 (rows, inputs) that it may
# keep, and for an expert the numbers of those rows in the step.
Hook = Callable[[tuple[Slot, ...], int | None, Floats, Array | None], object]

_STEP_BYTES = 12 << 20  # of working memory; more rows than this allows gain little
_STEP_ROWS = range(48, 256 + 1)


class NotFiniteError(FormatError):
    """The model's outputs have NaN or infinity in them."""


class Feed(NamedTuple):
    """Tokens that continue one text, and how many of the last ones' logits are wanted."""

    state: State
    ids: Array
    wanted: int = 1


class Rows(NamedTuple):
    """Consecutive rows of a step that continue one text. Without a state they are all of it."""

    length: int
    state: State | None = None
    dropped: int = 0  # how many of the first rows need not be finished

    @property
    def start(self) -> int:
        return self.state.length if self.state else 0


def bind_tensors(
    tensors: Tensors, assets: Mapping[str, bytes], metadata: Mapping[str, Any], label: str
) -> Binding:
    """Recognise a model and check its tensors."""
    shapes = {name: original_shape(tensor) for name, tensor in tensors.items()}
    _check_family_runs(stated_family(assets), label)
    binding = recognise(
        shapes, assets, metadata, label, lambda name: as_floats(tensors[name]).tolist()
    )
    return runnable(binding, label)


def runnable(binding: Binding, label: str) -> Binding:
    """Raise UnsupportedModelError for a model that converts, but that the runtime does not run."""
    spec = binding.spec
    _check_family_runs(spec.family, label)
    for op in {block.op for layer in spec.layers for block in layer}:
        state = op.state(spec.width)
        widest = kernels.MAX_HEAD_WIDTH if isinstance(state, Pages) else kernels.MAX_STATE_DEPTH
        width = getattr(state, "key_width", None) or getattr(
            op, "key_width", getattr(op, "state_width", 0)
        )
        if width > widest:
            raise UnsupportedModelError(
                f"{label}: its heads have width {width}, and the runtime takes at most {widest}"
            )
    return binding


def _check_family_runs(family: Family | None, label: str) -> None:
    if family and not family.runs:
        raise UnsupportedModelError(
            f"{label}: a {family} converts, but the runtime does not run it; use llama.cpp"
        )


class Network:
    """Tensors are looked up when they are first needed, and kept for as long as this object is.

    So a caller that wants one layer in memory, or other weights, makes another Network.
    `fma` lets float matrices use fused multiply-add, whose results depend on the CPU.
    """

    def __init__(
        self,
        binding: Binding,
        tensors: Tensors,
        label: str,
        *,
        threads: int | None = None,
        fma: bool = False,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        self.spec = spec = binding.spec
        self.label = label
        self.threads = threads or native.usable_cores()
        self.weights = weights = Weights(binding, tensors, label, fma=fma)
        self.layout = StateLayout(spec)
        # A hidden row has the residual stream first, and then whatever else later layers need.
        self.row_width = spec.width + self.layout.carried_floats
        self.context_length = min(spec.max_positions, kernels.MAX_POSITIONS)
        self.padding = spec.family.first_position(spec.config) - 1  # if positions skip that token
        stretched = [rope for rope in spec.ropes if rope.kind == "longrope"]
        # A longer text turns at other frequencies, from its first token on.
        self.short_length = stretched[0].original_context if stretched else self.context_length
        self._experts = (
            PagedExperts(weights, expert_cache) if expert_cache else MappedExperts(weights)
        )
        self._blocks: dict[tuple[range, bool], tuple[kernels.CheckedBlock, ...]] = {}

    @cached_property
    def step_rows(self) -> int:
        """How many rows a step should take, to be fast in little memory."""
        spec = self.spec
        inner = [
            op.experts_used * (3 * op.expert_width + spec.width)
            for op in spec.ops(Mixture).values()
        ]
        floats = 4 * spec.width + max(inner or [3 * spec.config.count("intermediate_size")])
        rows = _STEP_BYTES // (floats * np.dtype(np.float32).itemsize)
        if isinstance(self._experts, PagedExperts):  # each step may read every expert
            return _STEP_ROWS[-1]
        return min(max(rows, _STEP_ROWS[0]), _STEP_ROWS[-1])

    def check(self) -> None:
        """Look all the matrices up now, and so raise any error about their types."""
        self._blocks_of(range(len(self.spec.layers)), long=False)
        for layer, op in self.spec.ops(Mixture).items():
            self.weights.expert(layer, op, 0)
        if Role.HEAD in self.spec.family.roles:
            _ = self._head

    def step(self, feeds: Sequence[Feed]) -> list[Floats]:
        """Read tokens into their states, and return each feed's logits, (wanted, vocabulary).

        The feeds share their passes over the weights, and each gets what it would get alone. If
        this raises, the states must be rewound before they are used again.
        """
        order = sorted(range(len(feeds)), key=lambda number: feeds[number].state.long)
        ends = np.cumsum([feeds[number].wanted for number in order]).tolist()
        logits, done = np.empty((ends[-1], self.spec.vocabulary), np.float32), 0
        for long, group in groupby((feeds[number] for number in order), lambda f: f.state.long):
            for ids, texts in self._passes(list(group)):
                hidden = self.embed(ids, texts)
                self.run(hidden, texts, long=long)
                if kept := sum(text.length - text.dropped for text in texts):
                    self.logits(hidden[-kept:], logits[done : done + kept])
                    done += kept
        found = {n: logits[end - feeds[n].wanted : end] for n, end in zip(order, ends, strict=True)}
        return [found[number] for number in range(len(feeds))]

    def _passes(self, feeds: list[Feed]) -> Iterator[tuple[Array, list[Rows]]]:
        """Cut the feeds' rows, one feed after another, into equal passes of at most `step_rows`."""
        ids, texts = np.concatenate([feed.ids for feed in feeds]), []
        count, passed, row = -(-len(ids) // self.step_rows), 0, 0
        for state, own, wanted in feeds:
            left = len(own)
            while left:
                first, end = len(ids) * passed // count, len(ids) * (passed + 1) // count
                length = min(left, end - row)
                state.reserve(state.length + length, state.length + left)
                texts.append(Rows(length, state, min(max(left - wanted, 0), length)))
                left, row = left - length, row + length
                if row == end:
                    yield ids[first:end], texts
                    passed, texts = passed + 1, []

    def embed(
        self,
        ids: Array,
        texts: Iterable[Rows],
        types: Array | None = None,
        padding: int | None = None,
    ) -> Floats:
        """Return the first layer's input, (len(ids), row_width), for ids that are in range.

        `padding` is the padding token's id, for a caller that has renumbered the embedding's rows.
        """
        embedding, positions, token_types = self._tables
        assert embedding is not None
        hidden = rows_of(embedding, ids)
        if self.spec.embedding_scale != 1:
            hidden *= np.float32(self.spec.embedding_scale)
        if token_types is not None:
            table = as_floats(token_types).reshape(-1, self.spec.width)
            hidden += table[0 if types is None else types]
        if positions is not None:
            hidden += self._positions(
                positions, ids == (self.padding if padding is None else padding), texts
            )
        if self._embedding_norm:
            kernels.normalize_rows(self._embedding_norm, hidden, self.threads)
        if self.row_width == self.spec.width:
            return hidden
        rows = np.zeros((len(ids), self.row_width), np.float32)
        rows[:, : self.spec.width] = hidden
        if self._layer_inputs:
            start = self.spec.width + self.layout.carried_at[Role.LAYER_INPUT_TABLE]
            slices = self._slices(ids, hidden, *self._layer_inputs)
            rows[:, start : start + slices.shape[1]] = slices
        return rows

    def _positions(self, table: Tensor, is_padding: Array, texts: Iterable[Rows]) -> Floats:
        """RoBERTa counts on from its padding token's id, which is also that token's position."""
        spans = [np.arange(text.start, text.start + text.length) for text in texts]
        places, skipped = np.concatenate(spans), table.shape[0] - self.spec.context
        if not is_padding.any():
            return rows_of(table, places + skipped)
        by_text = np.split(is_padding, np.cumsum([len(span) for span in spans[:-1]], dtype=int))
        places -= np.concatenate([np.cumsum(flags) for flags in by_text])
        rows = rows_of(table, np.where(is_padding, max(skipped - 1, 0), places + skipped))
        if not skipped:  # GGUF lacks that row, which training leaves at zero
            rows[is_padding] = 0
        return rows

    def _slices(
        self,
        ids: Array,
        hidden: Floats,
        table: Tensor,
        projection: kernels.Projection,
        norm: kernels.Norm,
    ) -> Floats:
        """Return Gemma 4's input for each layer: a second embedding, plus the first projected."""
        looked_up, projected = rows_of(table, ids), np.empty((len(ids), table.shape[1]), np.float32)
        kernels.project_rows(projection, hidden, projected, self.threads)
        projected *= np.float32(1 / math.sqrt(self.spec.width))
        kernels.normalize_rows(norm, projected, self.threads)
        looked_up *= np.float32(math.sqrt(self.spec.weights(None)[Role.LAYER_INPUT_NORM].shape[0]))
        return (looked_up + projected) * np.float32(math.sqrt(0.5))

    def run(
        self,
        hidden: Floats,
        texts: Sequence[Rows],
        *,
        layers: range | None = None,
        long: bool = False,
        hook: Hook | None = None,
    ) -> None:
        """Take `hidden` through the layers in place, and advance the states, which have room.

        The rows that are not dropped end up together at the end of `hidden`.
        """
        chosen = self._blocks_of(layers or range(len(self.spec.layers)), long=long)
        sequences = []
        for length, state, dropped in texts:
            start, pages, floats = (
                (state.length, state.pages, state.recurrent) if state else (0, (), None)
            )
            sequences.append((length, start, length - dropped, pages, floats))
            if state:
                state.is_spoilt = True
        show = partial(_show, hook) if hook else None
        try:
            with self._experts.fetching() as fetch:
                kernels.run_blocks(
                    chosen, self.row_width, hidden, tuple(sequences), self.threads, show, fetch
                )
        except FloatingPointError:
            raise FormatError(
                f"{self.label}: attention met a key or value that is not finite, or that overflows "
                "its f16 cache; run the model in transformers, with load_model"
            ) from None
        for length, state, _ in texts:
            if state:
                state.advance(length)

    def final_norm(self, hidden: Floats) -> Floats:
        """Return the head's input for the last layer's output."""
        normalized = hidden[:, : self.spec.width].copy()
        if self._final_norm:
            kernels.normalize_rows(self._final_norm, normalized, self.threads)
        return normalized

    def logits(self, hidden: Floats, out: Floats | None = None) -> Floats:
        """Return (rows, vocabulary) for the last layer's output."""
        if out is None:
            out = np.empty((len(hidden), self.spec.vocabulary), np.float32)
        kernels.project_rows(self._head, self.final_norm(hidden), out, self.threads)
        if self.spec.logit_divisor != 1:
            out /= np.float32(self.spec.logit_divisor)
        self.check_finite(out)
        if self.spec.logit_cap:
            kernels.soft_cap(out, self.spec.logit_cap)
        return out

    def check_finite(self, outputs: Floats) -> None:
        if not native.max_abs(outputs) < np.inf:
            raise NotFiniteError(
                f"{self.label}: the model's outputs are not finite: a weight is NaN, or its "
                "activations overflow; convert the original again, with --dtype bf16 or f32"
            )

    def _blocks_of(self, layers: range, *, long: bool) -> tuple[kernels.CheckedBlock, ...]:
        if (layers, long) not in self._blocks:
            self._blocks[layers, long] = tuple(
                kernels.check_block(
                    self.weights.block(layer, block, long=long)
                    | self.layout.places.get((layer, number), {})
                )
                for layer in layers
                for number, block in enumerate(self.spec.layers[layer])
            )
        return self._blocks[layers, long]

    @cached_property
    def _tables(self) -> list[Tensor | None]:
        roles = (Role.EMBEDDING, Role.POSITIONS, Role.TOKEN_TYPES)
        return [self.weights.tensor(role) for role in roles]

    @cached_property
    def _layer_inputs(self) -> tuple[Tensor, kernels.Projection, kernels.Norm] | None:
        table, norm = (
            self.weights.tensor(Role.LAYER_INPUT_TABLE),
            self.weights.norm(Role.LAYER_INPUT_NORM),
        )
        if table is None or norm is None:
            return None
        return table, self.weights.projection([Role.LAYER_INPUT_PROJECTION]), norm

    @cached_property
    def _embedding_norm(self) -> kernels.Norm | None:
        return self.weights.norm(Role.EMBEDDING_NORM)

    @cached_property
    def _final_norm(self) -> kernels.Norm | None:
        return self.weights.norm(Role.FINAL_NORM)

    @cached_property
    def _head(self) -> kernels.Projection:
        return self.weights.projection([Role.HEAD])


def _show(hook: Hook, inputs: Inputs, x: bytearray, rows: bytes | None) -> None:
    numbers = None if rows is None else np.frombuffer(rows, np.uint32)
    hook(
        inputs.slots, inputs.expert, np.frombuffer(x, np.float32).reshape(-1, inputs.width), numbers
    )


def label_of(path: StrPath) -> str:
    return printable(os.fsdecode(path))


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and (threads := operator.index(threads)) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def open_bound(
    path: StrPath, options: Options, opened: ExitStack
) -> tuple[StrPath, Model, Binding]:
    """Return the path of the file that is mapped too: for GGUF, that is a copy."""
    mapped = opened.enter_context(as_container(path))
    model = opened.enter_context(open_model(mapped, options))
    return mapped, model, bind_tensors(model, model.assets, model.metadata, label_of(path))
