"""The forward pass of any family, over rows from one text or from several."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import native
from ..format.dtypes import Array
from ..format.errors import FormatError
from ..format.lazy import cached_property
from ..loader.experts.cache import ExpertCache
from ..loader.packed import Floats
from ..models.binding import Binding, recognise
from ..models.errors import UnsupportedModelError
from ..models.roles import Role
from ..native import runtime as kernels
from . import blocks
from .cache import CacheShape, KeyValueCache
from .experts import MappedExperts, PagedExperts
from .weights import Inputs, Tensor, Tensors, Weights, as_floats, original_shape, rows_of

# Gets a product's input: the matrices' names, their expert, float32 (rows, inputs) that it may
# keep, and for an expert the numbers of those rows in the step.
Tap = Callable[[tuple[str, ...], int | None, Floats, Array | None], object]

_STEP_BYTES = 12 << 20  # of working memory; more rows than this allows gain little
_STEP_ROWS = range(48, 256 + 1)


class NotFiniteError(FormatError):
    """The model's outputs have NaN or infinity in them."""


class Rows(NamedTuple):
    """Consecutive rows of a step that continue one text. Without a cache they are all of it."""

    length: int
    cache: KeyValueCache | None = None

    @property
    def start(self) -> int:
        return self.cache.length if self.cache else 0


def bind_tensors(
    tensors: Tensors,
    assets: Mapping[str, bytes],
    metadata: Mapping[str, Any],
    label: str,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> Binding:
    """Recognise a model and check its tensors. With `shapes`, only RoPE's tensors are read.

    Raises UnsupportedModelError if the runtime does not run its family or one of its settings.
    """
    shapes = shapes or {name: original_shape(tensor) for name, tensor in tensors.items()}
    binding = recognise(
        shapes, assets, metadata, label, lambda name: as_floats(tensors[name]).tolist()
    )
    if binding.settings.head_width > kernels.MAX_HEAD_SIZE:
        raise UnsupportedModelError(
            f"{label}: its heads have width {binding.settings.head_width}, and the runtime takes "
            f"at most {kernels.MAX_HEAD_SIZE}"
        )
    return binding


class Network:
    """Tensors are looked up when they are first needed, and kept for as long as this object is.

    So a caller that wants one layer in memory, or other weights, makes another Network.
    `fused` lets float matrices use fused multiply-add, whose results depend on the CPU.
    """

    def __init__(
        self,
        binding: Binding,
        tensors: Tensors,
        label: str,
        *,
        threads: int | None = None,
        fused: bool = False,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        self.settings = settings = binding.settings
        self.label = label
        self.threads = threads or native.usable_cores()
        self.weights = weights = Weights(binding, tensors, label, fused=fused)
        self.cache_shape = CacheShape(settings.layers, settings.kv_heads, settings.head_width)
        self.context_length = min(settings.max_positions, kernels.MAX_POSITIONS)
        stretched = [rope for rope in settings.ropes if rope and rope.kind == "longrope"]
        # A longer text turns at other frequencies, from its first token on.
        self.short_length = stretched[0].original_context if stretched else self.context_length
        self._experts = (
            PagedExperts(weights, expert_cache) if expert_cache else MappedExperts(weights)
        )
        self._blocks: dict[tuple[range, bool], tuple[kernels.CheckedBlock, ...]] = {}

    @cached_property
    def step_rows(self) -> int:
        """How many rows a step should take, to be fast in little memory."""
        settings = self.settings
        experts = settings.experts_used * (3 * settings.expert_width + settings.width)
        floats = 4 * settings.width + (experts or 3 * settings.feed_forward)
        rows = _STEP_BYTES // (floats * np.dtype(np.float32).itemsize)
        if isinstance(self._experts, PagedExperts):  # each step may read every expert
            return _STEP_ROWS[-1]
        return min(max(rows, _STEP_ROWS[0]), _STEP_ROWS[-1])

    def check(self) -> None:
        """Look all the matrices up now, and so raise any error about their types."""
        self._blocks_of(range(self.settings.layers), long=False)
        for layer in range(self.settings.layers if self.settings.experts else 0):
            blocks.feed_forward(self.weights, blocks.EXPERT, layer, 0)
        if self.settings.has(Role.HEAD):
            _ = self._head

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache(self.cache_shape)

    def embed(self, ids: Array, texts: Iterable[Rows]) -> Floats:
        """Give the first layer's input, (len(ids), width), for ids that are in range."""
        embedding, positions, token_types = self._tables
        assert embedding is not None
        hidden = rows_of(embedding, ids)
        if self.settings.embedding_scale != 1:
            hidden *= np.float32(self.settings.embedding_scale)
        if token_types is not None:
            hidden += rows_of(token_types, np.zeros(1, np.int64))
        if positions is not None:
            places = [np.arange(text.start, text.start + text.length) for text in texts]
            hidden += rows_of(positions, np.concatenate(places))
        if self._embedding_norm:
            kernels.normalize_rows(self._embedding_norm, hidden, self.threads)
        return hidden

    def run(
        self,
        hidden: Floats,
        texts: Sequence[Rows],
        *,
        layers: range | None = None,
        kept: int | None = None,
        long: bool = False,
        tap: Tap | None = None,
    ) -> None:
        """Take `hidden` through the layers in place, and lengthen the texts' caches.

        For one text with a cache, `kept` says how many of the last rows need to be finished.
        `long` is for a text that will have more than `short_length` tokens.
        """
        for length, cache in texts:
            if cache:
                cache.reserve(cache.length + length)
        sequences = tuple(
            (text.length, text.start, text.cache.pages if text.cache else None) for text in texts
        )
        chosen = self._blocks_of(layers or range(self.settings.layers), long=long)
        kept = len(hidden) if kept is None else kept
        show = partial(_show, tap) if tap else None
        try:
            with self._experts.fetching() as fetch:
                kernels.run_blocks(chosen, hidden, sequences, kept, self.threads, show, fetch)
        except FloatingPointError:
            raise FormatError(
                f"{self.label}: attention met a key or value that is not finite, or that overflows "
                "its f16 cache; run the model in transformers, with load_model"
            ) from None
        for length, cache in texts:
            if cache:
                cache.length += length

    def final_norm(self, hidden: Floats) -> Floats:
        """Give the head's input for the last layer's output."""
        normalized = hidden.copy()
        if self._final_norm:
            kernels.normalize_rows(self._final_norm, normalized, self.threads)
        return normalized

    def logits(self, hidden: Floats, out: Floats | None = None) -> Floats:
        """Give (rows, vocabulary) for the last layer's output."""
        if out is None:
            out = np.empty((len(hidden), self.settings.vocabulary), np.float32)
        kernels.project_rows(self._head, self.final_norm(hidden), out, self.threads)
        if self.settings.logit_divisor != 1:
            out /= np.float32(self.settings.logit_divisor)
        self.check_finite(out)
        if self.settings.logit_cap:
            kernels.soft_cap(out, self.settings.logit_cap)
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
                kernels.check_block(block)
                for layer in layers
                for block in (
                    blocks.attention_block(self.weights, layer, long=long),
                    blocks.feed_forward_block(self.weights, layer),
                )
            )
        return self._blocks[layers, long]

    @cached_property
    def _tables(self) -> list[Tensor | None]:
        roles = (Role.EMBEDDING, Role.POSITIONS, Role.TOKEN_TYPES)
        return [self.weights.tensor(role) for role in roles]

    @cached_property
    def _embedding_norm(self) -> kernels.Norm | None:
        return self.weights.norm(Role.EMBEDDING_NORM)

    @cached_property
    def _final_norm(self) -> kernels.Norm | None:
        return self.weights.norm(Role.FINAL_NORM)

    @cached_property
    def _head(self) -> kernels.Projection:
        return self.weights.projection((Role.HEAD,))


def _show(tap: Tap, inputs: Inputs, x: bytearray, rows: bytes | None) -> None:
    numbers = None if rows is None else np.frombuffer(rows, np.uint32)
    tap(
        inputs.names, inputs.expert, np.frombuffer(x, np.float32).reshape(-1, inputs.width), numbers
    )
