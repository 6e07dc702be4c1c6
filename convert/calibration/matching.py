"""Matching: rounding a file's down projections again, to make up for its errors before them.

The text goes through the original and through the file, a layer at a time. Part of the difference
between their residual streams can be predicted from the inputs of the layer's down projection. A
share of that prediction is added to its weights before they are rounded. Attention's output
projection gained nothing in its place.
"""

from collections.abc import Mapping

import numpy as np

from ...format.dtypes import F32, Array
from ...format.errors import FormatError
from ...loader.packed import Floats
from ...models.roles import Role, Slot
from ..arrays.lazy import Constant
from ..quantizing.policy import Choice
from ..tensors import Tensor, for_kernels
from .collection import Input, hessian_for, matrix_shape
from .gptq import Gradients, round_turn
from .hessians import for_strips, lengths_of
from .layerwise import Layerwise, Product, Stream, Tensors, Windows
from .work import Work

_SHARE = 0.5  # the rest would mostly fit the text's own noise
# Times the median. Without a limit, a few tokens' errors nearly triple the KL divergence.
_LONGEST_ERROR = 2
# Behind one of these norms, a down projection's products do not reach the stream as they are.
_LATER_NORMS = (Role.POST_FEED_FORWARD_NORM, Role.FEED_FORWARD_SUM_NORM, Role.SHARED_OUTPUT_NORM)


def match(
    model: Layerwise,
    tensors: Tensors,
    choices: Mapping[str, Choice],
    windows: Windows,
    gradients: Mapping[str, Gradients],
    work: Work,
) -> dict[str, Tensor]:
    """Return new blocks for some of the file's `tensors`. `work` is this file's alone.

    Only those that have both a choice and gradients are changed.
    """
    writers = _writers(model, choices.keys() & gradients.keys())
    missing = [layer for layer in writers if not work.has(str(layer))]

    def matched(layer: int) -> dict[str, Tensor]:
        name = writers.get(layer)
        return {name: work.tensor(str(layer), tensors[name])} if name else {}

    if missing:
        exact, own = (model.embed(each, windows) for each in (model.quick_tensors, tensors))
        state, latest = [exact.rows, own.rows], min(missing) * model.can_resume(own)
        for layer in work.stages(
            "matching", max(missing) + 1, state, model.pipeline, latest=latest
        ):
            model.run_stage(layer, model.quick_tensors, exact)
            if layer in missing:
                name = writers[layer]
                fit = _Fit(model, name, gradients[name], exact, own.with_rows(own.rows.copy()))
                with_original = {**tensors, name: model.quick_tensors[name]}
                model.run_stage(layer, with_original, fit.own, fit.add)
                fit.round(choices[name], _SHARE / _residual_scale(model, layer), work, str(layer))
                del fit
            model.run_stage(layer, {**tensors, **matched(layer)}, own)
        model.release()
        work.remove("matching")
    return {name: tensor for layer in writers for name, tensor in matched(layer).items()}


def _writers(model: Layerwise, names: set[str]) -> dict[int, str]:
    """Return, by layer, those of these matrices that are down projections into the stream."""
    named = {slot: name for name, slot in model.source.roles.slots.items()}
    return {
        layer: name
        for layer in range(model.layers)
        if (name := named.get(Slot(Role.DOWN, layer), "")) in names
        and not any(Slot(norm, layer) in named for norm in _LATER_NORMS)
        and matrix_shape(model.source, name)[0] == model.width
    }


def _residual_scale(model: Layerwise, layer: int) -> float:
    try:
        return model.source.binding.spec.layers[layer][-1].residual_scale or 1
    except FormatError:  # a family that only transformers knows
        return 1


class _Fit:
    """Watches one matrix's inputs while the stream `own` goes through the layer after `exact`."""

    def __init__(
        self, model: Layerwise, name: str, gradients: Gradients, exact: Stream, own: Stream
    ) -> None:
        self._model, self._name, self._gradients = model, name, gradients
        self._exact, self.own, self._steps = exact, own, model.steps(own.windows)
        self._threads = model.pipeline.local_threads
        self._hessian = hessian_for(model, name, self._threads, [gradients.tokens])
        self._products = np.zeros(matrix_shape(model.source, name), np.float32)

    def add(self, products: list[Product], sinks: Array) -> None:
        rows = next(self._steps).rows
        errors = (self._exact.rows[rows] - self.own.rows[rows])[:, : self._model.width]
        for names, _, inputs, _ in products:
            if self._name in names and len(inputs) == len(errors):
                self._add(inputs, errors, sinks)

    def _add(self, inputs: Floats, errors: Floats, sinks: Array) -> None:
        lengths = lengths_of(inputs)
        lengths[lengths == 0] = np.inf
        self._hessian.add(inputs, sinks)  # which scales them, so the errors are scaled alike
        sizes = lengths_of(errors) / lengths
        limited = np.minimum(sizes, _LONGEST_ERROR * np.median(sizes)) / np.where(sizes, sizes, 1)
        scaled = errors * np.where(sinks, 0, limited * lengths_of(inputs) / lengths)[:, None]

        def add(strip: slice) -> None:
            self._products[:, strip] += scaled.T @ inputs[:, strip]

        for_strips(add, inputs.shape[1], self._threads)

    def round(self, choice: Choice, share: float, work: Work, file: str) -> None:
        model, name = self._model, self._name
        model.release()
        original = for_kernels(model.source.tensors[name], transpose=choice.transpose)
        weights = model.pipeline.read(name, original.array).astype(np.float32)
        if self._hessian.diagonal.any():
            weights += share * self._hessian.regress(self._products)
        turn = [Input((name,), None, self._hessian.statistics())]
        target = {name: Tensor(F32, Constant.of(weights))}
        with work.writing(file) as path:
            files, wanted = {(name, choice.dtype.name): path}, {name: [Choice(choice.dtype)]}
            round_turn(model, turn, wanted, files, work.folder, {name: self._gradients}, target)
