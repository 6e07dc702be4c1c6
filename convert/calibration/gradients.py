"""How the output depends on each matrix's products, measured in torch for --refine.

The text goes forwards and then backwards, a layer at a time. Each layer's input waits on the disk,
and the layer is run again on the way back, so memory does not grow with the model's depth.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ...format.dtypes import BF16, F32
from ...format.experts import number_in_name
from .collection import matrix_shape
from .gptq import STEP_ROWS, Gradients
from .layerwise import Stream, Windows
from .on_torch import OnTorch, Watch, Weights
from .work import Work, digest_of

_LONGEST_GRADIENT = 20  # times the median. A few tokens have thousands, and would drown the rest
_LOGIT_COPIES = 4  # that are alive at once
_PASS = "differentiating"


class StoredGradients(Mapping[str, Gradients]):
    """Reads a matrix's gradients from the disk whenever they are asked for."""

    def __init__(self, names: Sequence[str], work: Work) -> None:
        self._files, self._work = {name: digest_of([name]) for name in names}, work

    def __getitem__(self, name: str) -> Gradients:
        return Gradients(*self._work.load(self._files[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def has(self, name: str) -> bool:
        return self._work.has(self._files[name])

    def save(self, name: str, gradients: Gradients) -> None:
        self._work.save(self._files[name], gradients)


class Differentiator:
    def __init__(self, model: OnTorch) -> None:
        self.model, tensors = model, model.source.tensors
        # By layer. An expert sees too few tokens for the moments of its gradients to mean much.
        self._dense = [
            [n for n in names if len(tensors[n].shape) == 2 and number_in_name(n) is None]
            for names in model.matrices[:-1]
        ]

    def _gradient_bytes(self, names: Sequence[str], tokens: int) -> int:
        rows = sum(matrix_shape(self.model.source, name)[0] for name in names)
        return (rows * STEP_ROWS + tokens * len(names)) * F32.block_bytes

    def disk_bytes(self, tokens: int) -> int:
        inputs = tokens * self.model.width * BF16.block_bytes
        return sum(inputs + self._gradient_bytes(names, tokens) for names in self._dense)

    def check_memory(self, tokens: int, window: int) -> None:
        """A stage's weights are there as read and as multiplied."""
        model, tensors = self.model, self.model.source.tensors
        weights = max(sum(math.prod(tensors[n].shape) for n in names) for names in model.matrices)
        rows = 2 * tokens * model.width * F32.block_bytes
        found = max(self._gradient_bytes(names, tokens) for names in self._dense)
        model.check_memory(2 * weights + window * _LOGIT_COPIES * model.vocabulary, rows + found)

    def measure(self, windows: Windows, work: Work) -> StoredGradients:
        """Return each dense matrix's gradients in the original."""
        model, layers = self.model, self.model.layers
        store = Work(work.part("gradients").folder, is_kept=True)
        found = StoredGradients([name for names in self._dense for name in names], store)
        missing = [n for n, names in enumerate(self._dense) if not all(map(found.has, names))]
        if not missing:
            return found
        # Up to the head, the stream's rows are hidden rows. From there on they are their gradients.
        stream, last = model.embed(model.source.tensors, windows), 2 * layers
        unsaved = (layer for layer in range(layers) if not store.has(f"input-{layer}"))
        latest = next(unsaved, last - max(missing)) * model.can_resume(stream)
        for stage in work.stages(_PASS, last + 1, [stream.rows], model.pipeline, latest=latest):
            if stage < layers:
                store.save(f"input-{stage}", [stream.rows.astype(BF16.array_dtype).view(np.uint16)])
                with _quickly(model.layer_weights(stage, model.source.tensors)):
                    model.run_stage(stage, model.source.tensors, stream)
            elif stage == layers:
                self._through_head(stream)
            else:
                (inputs,) = store.load(f"input-{last - stage}")
                hidden = torch.from_numpy(inputs).view(torch.bfloat16)
                for name, gradients in self._back(last - stage, hidden, stream).items():
                    found.save(name, gradients)
        model.release()
        work.remove(_PASS)
        for layer in range(layers):
            store.remove(f"input-{layer}")
        return found

    def _through_head(self, stream: Stream) -> None:
        model = self.model
        head = model.head(model.source.tensors).weights
        with _quickly(head):
            for windows, tokens in model.steps(stream.windows):
                rows = torch.tensor(stream.rows[tokens], device=model.device, requires_grad=True)
                with torch.enable_grad():
                    logits = model.call_head(head, rows)
                sample = _fisher_sample(logits.detach(), seed=windows[0])
                stream.rows[tokens] = torch.autograd.grad(logits, rows, sample)[0].cpu().numpy()

    def _back(self, layer: int, hidden: torch.Tensor, stream: Stream) -> dict[str, Gradients]:
        """Take the gradients in `stream` back through a layer whose input was `hidden`."""
        model, source = self.model, self.model.source
        found = {
            name: Gradients(
                np.zeros(len(hidden), np.float32),
                np.zeros((matrix_shape(source, name)[0], STEP_ROWS), np.float32),
            )
            for name in self._dense[layer]
        }
        weights = model.layer_weights(layer, source.tensors)
        origins, matrices = model.row_origins(layer, found), model.uses(layer, weights)
        with _quickly(weights):
            for windows, tokens in model.steps(stream.windows):
                rows = hidden[tokens].to(model.device, torch.float32).requires_grad_()
                with torch.enable_grad(), Watch(matrices, len(rows)) as watch:
                    output = model.call_layer(layer, weights, rows, stream, windows[0])
                for matrix, _, axis, inputs, _, outputs in watch.seen:
                    if outputs.requires_grad and inputs.shape[:-1].numel() == len(rows):
                        lengths = inputs.detach().norm(dim=-1).flatten()
                        for name, places in origins.get((matrix.name, axis), {}).items():
                            add = partial(_add, found[name], places, tokens, lengths)
                            outputs.register_hook(add)
                given = torch.tensor(stream.rows[tokens], device=model.device)
                stream.rows[tokens] = torch.autograd.grad(output, rows, given)[0].cpu().numpy()
        arrays = [stream.rows, *(array for gradients in found.values() for array in gradients)]
        if not all(np.isfinite(array).all() for array in arrays):
            raise model.not_finite("the backward pass")
        return found


class _InBf16(TorchFunctionMode):
    """Makes the linear layers' products with these weights in bf16. All else stays in f32."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights = {id(weight): weight for weight in weights.values()}
        self._narrowed: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not linear or kwargs or id(args[1]) not in self._weights:
            return func(*args, **kwargs or {})
        inputs, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if id(weight) not in self._narrowed:
            self._narrowed[id(weight)] = weight.bfloat16()
        outputs = linear(inputs.bfloat16(), self._narrowed[id(weight)]).float()
        return outputs if bias is None else outputs + bias


def _quickly(weights: Weights) -> AbstractContextManager[object]:
    """Gradients only weigh the errors, so bf16 will do. A CPU that has it is four times as fast."""
    is_native = torch.cpu._is_avx512_bf16_supported() and all(w.is_cpu for w in weights.values())
    return _InBf16(weights) if is_native else nullcontext()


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
