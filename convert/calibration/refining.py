"""What --refine does in torch: measuring the output's gradients, and distilling the scales.

Both take a window at a time through the whole model and back. Weights are read again for every
window, and a layer is run again on the way back, so that memory need not hold the model.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from ...format.dtypes import F32, Array, DType
from ...format.experts import number_in_name
from ...native.kernels import BLOCK_TYPES
from ..arrays.lazy import Constant
from ..tensors import Tensor, cast
from .collection import matrix_shape
from .gptq import STEP_ROWS, Gradients
from .layerwise import Stream, Tensors, Windows
from .on_torch import OnTorch, Watch, Weights
from .work import Work, digest_of

_RESIDENT_WEIGHTS = 1 << 27  # so many are read once, and their layers run once for each window
_SAVED_EVERY = 8  # windows
_LONGEST_GRADIENT = 20  # times the median. A few tokens have thousands, and would drown the rest
_LOGIT_COPIES = 4  # that are alive at once
# Adam's first step in a relative change, at 4.5 bits a weight. It doubles with the errors.
_RATE, _RATE_BITS = 1.5e-3, 4.5
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_EPOCHS = 1

# Takes a layer's number, its input and a window's number, and returns the layer's output.
_RunLayer = Callable[[int, torch.Tensor, int], torch.Tensor]


class Refiner:
    def __init__(self, model: OnTorch) -> None:
        self.model = model
        source = model.source
        self._sizes = [
            sum(math.prod(source.tensors[name].shape) for name in names) for names in model.matrices
        ]
        self._resident = int(np.sum(np.cumsum(self._sizes[:-1]) <= _RESIDENT_WEIGHTS))
        # An expert sees too few tokens for the moments of its gradients to mean much.
        self.dense = [
            name
            for names in model.matrices[:-1]
            for name in names
            if len(source.tensors[name].shape) == 2 and number_in_name(name) is None
        ]

    def gradient_bytes(self, tokens: int) -> int:
        rows = sum(matrix_shape(self.model.source, name)[0] for name in self.dense)
        return (rows * STEP_ROWS + tokens * (len(self.dense) + self.model.width)) * F32.block_bytes

    def state_bytes(self, blocks: int) -> int:
        """Each block has a change, its gradient and Adam's two moments."""
        return 4 * blocks * F32.block_bytes

    def check_memory(self, tokens: int, window: int, blocks: int) -> None:
        """A layer's weights are there as read, as scaled and as gradients, beside two heads."""
        *layers, head = self._sizes
        floats = 3 * (sum(layers[: self._resident]) + max(layers)) + 2 * head
        floats += window * (_LOGIT_COPIES * self.model.vocabulary + len(layers) * self.model.width)
        self.model.check_memory(floats, self.gradient_bytes(tokens) + self.state_bytes(blocks))

    def _through_layers(self, stream: Stream, window: int, run: _RunLayer) -> torch.Tensor:
        rows = torch.tensor(stream.rows[_rows_of(stream.windows, window)], device=self.model.device)
        rows.requires_grad_()
        for layer in range(self.model.layers):
            if layer < self._resident:
                rows = run(layer, rows, window)
            else:
                rows = checkpoint(run, layer, rows, window, use_reentrant=False)
        return rows

    def _reader(self, tensors: Tensors) -> Callable[[int], Weights]:
        """Return a function that gives the tensors of a layer, under the source's names."""
        resident = [self.model.read_layer(layer, tensors) for layer in range(self._resident)]
        return lambda n: resident[n] if n < len(resident) else self.model.read_layer(n, tensors)

    def _turns(self, name: str, count: int, state: list[Array], work: Work) -> Iterator[int]:
        """Yield the steps that are left. The last state stays, so a finished pass has none."""
        turns = math.ceil(count / _SAVED_EVERY)
        for turn in work.stages(name, turns, state, self.model.pipeline, latest=turns):
            yield from range(count)[turn * _SAVED_EVERY :][:_SAVED_EVERY]

    def measure(self, windows: Windows, work: Work) -> tuple[dict[str, Gradients], Array]:
        """Return each dense matrix's gradients in the original, and the last layer's output."""
        model, source = self.model, self.model.source
        stream, read = model.embed(source.tensors, windows), self._reader(source.tensors)
        head, expected = model.head(source.tensors).weights, np.zeros_like(stream.rows)
        found = {
            name: Gradients(
                np.zeros(len(expected), np.float32),
                np.zeros((matrix_shape(source, name)[0], STEP_ROWS), np.float32),
            )
            for name in self.dense
        }
        origins = [model.row_origins(layer, found) for layer in range(model.layers)]

        def run(layer: int, rows: torch.Tensor, window: int) -> torch.Tensor:
            weights = model.make_layer(layer, read(layer))
            with Watch(model.uses(layer, weights), len(rows)) as watch:
                output = model.call_layer(layer, weights, rows, stream, window)
            for matrix, _, axis, inputs, _, outputs in watch.seen:
                if outputs.requires_grad and inputs.shape[:-1].numel() == len(rows):
                    lengths = inputs.detach().norm(dim=-1).flatten()
                    for name, places in origins[layer].get((matrix.name, axis), {}).items():
                        tokens = _rows_of(windows, window)
                        outputs.register_hook(partial(_add, found[name], places, tokens, lengths))
            return output

        state = [expected, *(array for gradients in found.values() for array in gradients)]
        for window in self._turns("differentiating", len(windows), state, work):
            with torch.enable_grad():
                rows = self._through_layers(stream, window, run)
                logits = model.call_head(head, rows)
            expected[_rows_of(windows, window)] = rows.detach().cpu().numpy()
            logits.backward(_fisher_sample(logits.detach(), seed=window))
        if not all(np.isfinite(array).all() for array in state):
            raise model.not_finite("the backward pass")
        return found, expected

    def distil(
        self,
        tensors: Tensors,
        rounded: Collection[str],
        windows: Windows,
        expected: Array,
        work: Work,
        key: object,
    ) -> dict[str, Tensor]:
        """Train the blocks' scales and the norms on the KL divergence, with the codes fixed.

        Return the tensors that changed. `key` tells this file's training from others' in `work`.
        """
        model, rates = self.model, self._rates(tensors, rounded)
        if not rates:
            return {}
        # For each tensor: the relative changes, and Adam's moments of their gradients.
        state = {name: np.zeros((3, *tensors[name].array.shape), np.float32) for name in rates}
        changes = {name: torch.from_numpy(own[0]).requires_grad_() for name, own in state.items()}
        stream, read = model.embed(tensors, windows), self._reader(tensors)
        original, outside = model.head(model.source.tensors).weights, model.read_head(tensors)

        def changed(weights: Weights) -> Weights:
            own = (name for name in weights if name in changes)
            return weights | {n: _scaled(weights[n], changes[n], tensors[n]) for n in own}

        def run(layer: int, rows: torch.Tensor, window: int) -> torch.Tensor:
            weights = model.make_layer(layer, changed(read(layer)))
            return model.call_layer(layer, weights, rows, stream, window)

        random = np.random.default_rng(0)
        order = np.concatenate([random.permutation(len(windows)) for _ in range(_EPOCHS)]).tolist()
        for step in self._turns(
            f"distilling-{digest_of([key])}", len(order), [*state.values()], work
        ):
            wanted = torch.tensor(expected[_rows_of(windows, order[step])], device=model.device)
            with torch.enable_grad():
                rows = self._through_layers(stream, order[step], run)
                logits = model.call_head(model.make_head(changed(outside)), rows)
            gradient = model.call_head(original, wanted).softmax(-1).neg_()
            logits.backward(gradient.add_(logits.detach().softmax(-1)))
            for name, change in changes.items():
                if change.grad is not None:
                    rate = rates[name] * (1 - step / len(order))
                    _adam(torch.from_numpy(state[name]), change.grad, step, rate)
                    change.grad = None
        scratch = Work(model.pipeline.scratch_folder(), is_kept=False)
        return {n: self._applied(n, tensors[n], 1 + own[0], scratch) for n, own in state.items()}

    def _rates(self, tensors: Tensors, rounded: Collection[str]) -> dict[str, float]:
        """Tied tensors stay as they are, and so does the head, most of whose rows no text meets."""
        uses, roles = Counter(tensors.values()), self.model.source.roles
        alone = [name for name, tensor in tensors.items() if uses[tensor] == 1]
        inside = {name for names in self.model.matrices[:-1] for name in names if name in rounded}
        rates = {name: _rate_for(tensors[name].dtype) for name in alone if name in inside}
        if not rates:
            return {}
        norms = (
            n for n in alone if roles.reason_to_keep(n) == "norm" and tensors[n].dtype.is_float
        )
        return rates | dict.fromkeys(norms, float(np.median([*rates.values()])))

    def _applied(self, name: str, tensor: Tensor, factors: Array, scratch: Work) -> Tensor:
        if not tensor.dtype.has_blocks:
            values = self.model.read_floats(name, tensor).astype(np.float32) * factors
            return cast(Tensor(F32, Constant.of(values)), tensor.dtype)
        blocks = self.model.pipeline.read(name, tensor.array).view(np.uint8)
        blocks, largest = blocks.reshape(factors.size, -1), np.finfo(np.float16).max
        for at in BLOCK_TYPES[tensor.dtype.name].f16_offsets:
            halves = blocks[:, at : at + 2].view(np.float16)
            halves[...] = np.clip(halves * factors.reshape(-1, 1), -largest, largest)
        with scratch.writing(file := digest_of([name])) as path:
            path.write_bytes(blocks.data)
        return scratch.tensor(file, tensor)


def _rows_of(windows: Windows, window: int) -> slice:
    start = sum(map(len, windows[:window]))
    return slice(start, start + len(windows[window]))


def _fisher_sample(logits: torch.Tensor, seed: int) -> torch.Tensor:
    """Return a random gradient of the logits whose covariance is the KL divergence's Hessian.

    A sign for every word varies far less than the gradient for one drawn word does.
    """
    signs = np.random.default_rng(seed).integers(2, size=logits.shape, dtype=np.int8) * 2 - 1
    chances = logits.softmax(-1)
    sample = chances.sqrt().mul_(torch.from_numpy(signs).to(logits.device))
    return sample.sub_(chances.mul_(sample.sum(-1, keepdim=True)))


def _add(
    found: Gradients, places: torch.Tensor, tokens: slice, inputs: torch.Tensor, given: torch.Tensor
) -> None:
    """Take the gradients of a product's outputs, of which `places` are this matrix's rows."""
    rows = given.reshape(len(inputs), -1)[:, places]
    lengths = rows.norm(dim=1)
    found.tokens[tokens] = (lengths * inputs).cpu().numpy()
    # Each token counts by its gradient's length, and not by the square, which is too noisy.
    counts = lengths.clamp(max=_LONGEST_GRADIENT * lengths.median())
    rows *= (counts.sqrt() / lengths).nan_to_num_(0, 0)[:, None]
    for start in range(0, len(places), STEP_ROWS):
        part = rows[:, start : start + STEP_ROWS]
        found.moments[start : start + STEP_ROWS, : part.shape[1]] += (part.T @ part).cpu().numpy()


def _rate_for(dtype: DType) -> float:
    return float(_RATE * 2 ** (_RATE_BITS - 8 * dtype.block_bytes / dtype.block_elements))


def _scaled(weight: torch.Tensor, change: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    """Multiply each block of the weight, or each value of a norm, by 1 + its change."""
    blocks = (weight.mT if tensor.transposed else weight).reshape(*change.shape, -1)
    scaled = (blocks * (1 + change)[..., None]).flatten(-2)
    return scaled.mT if tensor.transposed else scaled


def _adam(state: torch.Tensor, gradient: torch.Tensor, step: int, rate: float) -> None:
    """The mean is left to start from zero, which warms the rate up."""
    change, mean, squares = state
    gradient.nan_to_num_(0, 0, 0)
    mean.lerp_(gradient, 1 - _MOMENTUM)
    squares.lerp_(gradient.square_(), 1 - _SQUARES_MOMENTUM)
    spread = (squares / (1 - _SQUARES_MOMENTUM ** (step + 1))).sqrt_().add_(1e-12)
    change.addcdiv_(mean, spread, value=-rate)
