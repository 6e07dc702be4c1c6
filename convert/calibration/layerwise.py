"""Running a model straight from its source, with one layer in memory at a time."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ... import native
from ...format.atomic import check_space
from ...format.dtypes import Q8_0, Array
from ...format.errors import FormatError
from ...format.lazy import cached_property
from ...format.specs import TensorSpec
from ...loader.packed import Floats, pack
from ...models.roles import Role, Slot
from ...models.values import UnsupportedModelError
from ...native import system
from ...runtime import weights
from ...runtime.network import Hook, Network, Rows, runnable
from ...runtime.text import Text
from ..divergence import Closeness, divergence
from ..running.pipeline import Pipeline
from ..source import Source
from ..tensors import Tensor, as_floats, for_kernels, quantize

Windows = Sequence[Array]  # token ids; each window is read without the ones before it

_STEP_ROWS = 512  # enough to keep the products at full speed; more only cost page faults
_STAT_BLOCK_BYTES = 512
_USE_IMATRIX = "to weight the rounding without running the model, use --imatrix"

_ROWS = 128  # of logits at a time


class _Loaded(dict[str, weights.Tensor]):
    """Reads each tensor when the runtime first asks for it."""

    def __init__(self, tensors: Mapping[str, Tensor], pipeline: Pipeline, source: Source) -> None:
        self._tensors, self._pipeline, self._source = tensors, pipeline, source

    def __missing__(self, name: str) -> weights.Tensor:
        tensor = self._tensors[name]
        if tensor.dtype.has_blocks and tensor.dtype.multipliable:
            is_stack = len(tensor.shape) > 2
            spec = TensorSpec(
                tensor.dtype, tensor.shape, transposed=tensor.transposed, stacked=is_stack
            )
            self[name] = pack(spec, self._pipeline.read(name, tensor.array))
            return self[name]
        values = self._pipeline.read(name, for_kernels(as_floats(tensor)).array)
        if not math.isfinite(native.max_abs(values)):
            raise FormatError(
                f"{self._source.path}: tensor '{self._source.given_name(name)}' holds NaN or "
                "infinity, so the model's activations are not finite; "
                "start from a sound copy of the model"
            )
        return self.setdefault(name, values)


class Layerwise:
    """A language model whose tensors are read for each layer, and dropped after it.

    Raises UnsupportedModelError, which suggests --imatrix, if the runtime cannot run the source.
    """

    def __init__(self, source: Source, pipeline: Pipeline) -> None:
        self.source, self.pipeline, self.label = source, pipeline, str(source.path)
        try:
            self.binding = runnable(source.binding, self.label)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"cannot calibrate {error}; {_USE_IMATRIX}") from None
        self.spec = self.binding.spec
        if not self.spec.family.causal:
            raise UnsupportedModelError(
                f"cannot calibrate {self.label}: a {self.spec.family} model does not predict "
                f"text; {_USE_IMATRIX}"
            )
        self.text = Text(source.assets, source.metadata, self.label)
        self.longest_window = self.network({}).short_length
        self.embedding = str(self.binding.name(Role.EMBEDDING))
        self.head = str(self.binding.name(Role.HEAD))

    @cached_property
    def matrices(self) -> list[list[str]]:
        """Name what each layer multiplies by, and last the head."""
        stages: list[list[str]] = [[] for _ in range(len(self.spec.layers))]
        for slot, name in self.binding.names.items():
            if slot.layer is not None and self._is_quantizable(slot):
                stages[slot.layer].append(name)
        return [*stages, [self.head]]

    def _is_quantizable(self, slot: Slot) -> bool:
        return not slot.bias and self.spec.weight(slot).is_quantizable

    def experts_in(self, name: str) -> Sequence[int | None]:
        """Return the expert that each matrix of a tensor belongs to, if any."""
        shape, slot = self.source.tensors[name].shape, self.source.roles.slots.get(name)
        return range(shape[0]) if len(shape) > 2 else [slot and slot.expert]

    @cached_property
    def in_q8_0(self) -> dict[str, Tensor]:
        """The model in q8_0, whose activations are nearly the same and several times as cheap."""
        tensors = {name: self.source.tensors[name] for name in self.binding.names.values()}
        for slot, name in self.binding.names.items():
            tensor = as_floats(tensors[name])
            if self._is_quantizable(slot):
                transpose = self.binding.naming.is_transposed(slot)
                if self.spec.weight(slot).shape[-1] % Q8_0.block_elements == 0:
                    tensor = quantize(tensor, Q8_0, transpose=transpose)
            tensors[name] = tensor
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> dict[str, weights.Tensor]:
        return _Loaded(tensors, self.pipeline, self.source)

    def network(self, loaded: weights.Tensors) -> Network:
        threads = self.pipeline.local_threads
        return Network(self.binding, loaded, self.label, threads=threads, fma=True)

    def scratch_array(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        """Return zeros that lie in a nameless file beside the output, and not in private memory.

        A write to a mapped hole on a full disk kills the process, so where the filesystem cannot
        reserve the blocks, private memory is used after all.
        """
        near, size = self.pipeline.near, math.prod(shape) * np.dtype(dtype).itemsize
        check_space(near, size)
        with tempfile.TemporaryFile(dir=near.parent) as file:
            try:
                system.preallocate(file.fileno(), size)
            except OSError as error:
                error.filename = str(near)
                raise
            blocks = getattr(os.fstat(file.fileno()), "st_blocks", None)  # Windows makes no holes
            if blocks is not None and blocks * _STAT_BLOCK_BYTES < size:
                return np.zeros(shape, dtype)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))

    def embed(self, tensors: Mapping[str, Tensor], windows: Windows) -> Floats:
        network = self.network(self.load(tensors))
        ids = np.concatenate(windows)
        hidden = np.empty((len(ids), network.row_width), np.float32)
        for span, texts in steps(windows):
            hidden[span] = network.embed(ids[span], texts)
        return hidden

    def run_layer(self, network: Network, layer: int, hidden: Floats, windows: Windows) -> None:
        """Take the windows' rows through one layer, in place."""
        for span, texts in steps(windows):
            self.run_step(network, layer, hidden[span], texts)

    def run_step(
        self,
        network: Network,
        layer: int,
        rows: Floats,
        texts: list[Rows],
        hook: Hook | None = None,
    ) -> None:
        network.run(rows, texts, layers=range(layer, layer + 1), hook=hook)
        if not math.isfinite(native.max_abs(rows)):
            raise self.not_finite(f"layer {layer}")

    def not_finite(self, place: str) -> FormatError:
        return FormatError(
            f"{self.label}: the activations of {place} are not finite, so it cannot be calibrated; "
            f"start from a sound copy of the model, or, {_USE_IMATRIX}"
        )

    def run(self, tensors: Mapping[str, Tensor], windows: Windows, title: str) -> Floats:
        """Return the last layer's output."""
        hidden = self.embed(tensors, windows)
        with self.pipeline.progress(title, len(self.spec.layers)) as advance:
            for layer in range(len(self.spec.layers)):
                self.run_layer(self.network(self.load(tensors)), layer, hidden, windows)
                advance(1)
        return hidden


def steps(windows: Windows) -> Iterator[tuple[slice, list[Rows]]]:
    """Group the windows into steps, and give the rows that each covers."""
    count, start = max(1, _STEP_ROWS // max(map(len, windows))), 0
    for first in range(0, len(windows), count):
        texts = [Rows(len(window)) for window in windows[first : first + count]]
        stop = start + sum(text.length for text in texts)
        yield slice(start, stop), texts
        start = stop


def closeness(
    original: Network,
    expected: Floats,
    others: Sequence[tuple[Network, Floats]],
    advance: Callable[[float], object] = lambda _: None,
) -> list[Closeness]:
    """Compare the last layer's outputs, each through its own network's head."""
    tokens = len(expected)
    sums = np.zeros((len(others), 2))
    for start in range(0, tokens, _ROWS):
        rows = slice(start, start + _ROWS)
        logits = original.logits(expected[rows])
        for total, (network, hidden) in zip(sums, others, strict=True):
            found = divergence(logits, network.logits(hidden[rows]))
            total += found.kl.sum(), found.agrees.sum()
            advance(len(logits) / tokens)
    return [Closeness(tokens, kl, agreed) for kl, agreed in (sums / tokens).tolist()]
