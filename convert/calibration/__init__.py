"""What --calibrate, --imatrix and --size add to a conversion."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ...format.atomic import check_space
from ...format.container import StrPath
from ...format.dtypes import Array
from ...format.errors import counted, some_tensors
from ...format.lazy import cached_property
from ...loader.packed import Floats
from ...models.values import UnsupportedModelError
from ..arrays.lazy import swap_last_two
from ..divergence import Closeness
from ..quantizing.policy import Choice, Choices
from ..running.pipeline import Pipeline
from ..source import Source
from ..tensors import Tensor, quantize, quantize_by_importance
from .collection import Fallbacks, observe
from .gptq import InputStatistics, Statistics, round_tensors
from .hessians import importance_of
from .imatrix import match_imatrix, read_imatrix
from .layerwise import Layerwise, closeness
from .size_search import PROBE_TOKENS, Candidates, Changes, measure_sensitivities
from .texts import OWN_TOKENS, Texts, read_text, write_text


class Calibration:
    """Making one raises every error that can be known before the long work starts.

    numpy's BLAS is held to one thread while its methods run. The pipeline's threads share the
    work out in fixed pieces instead, so the bytes don't depend on their number.
    """

    def __init__(
        self,
        source: Source,
        choices: Choices,
        pipeline: Pipeline,
        calibrate: StrPath | None,
        imatrix: StrPath | None,
        size: int | None,
    ) -> None:
        self._source, self._choices, self._pipeline = source, choices, pipeline
        self._importance: dict[str, Array] | None = None
        self._from_file: Texts | None = None
        if not (size or _to_blocks(choices.changes)):
            raise ValueError(
                "--calibrate and --imatrix improve rounding, but no tensor is being rounded to "
                "blocks; add --size, or a --dtype such as q4_k_m"
            )
        if imatrix is not None:
            path = Path(imatrix)
            matched = match_imatrix(read_imatrix(path), source, self._matrix_shapes(), path)
            self._importance = {name: importance_of(values) for name, values in matched.items()}
        elif calibrate is None or calibrate == "self":
            _ = self._model
        else:
            self._from_file = read_text(Path(calibrate), self._model)
        if imatrix is None:
            self._check_space(_to_blocks(choices.changes))

    def _check_space(self, wanted: Changes) -> None:
        """The rounded blocks wait beside the output until that has been written."""
        tensors, output = self._source.tensors, self._pipeline.output_bytes
        blocks = {quantize(tensors[name], t, transpose=flip) for name, (t, flip) in wanted.items()}
        # With a size to reach, the types start out larger than they will end.
        check_space(self._pipeline.near, output + min(output, sum(t.nbytes for t in blocks)))

    @cached_property
    def _model(self) -> Layerwise:
        return Layerwise(self._source, self._pipeline)

    @cached_property
    def _texts(self) -> Texts:
        tokens = OWN_TOKENS if self._importance is None else PROBE_TOKENS
        return self._from_file or write_text(self._model, tokens)

    @cached_property
    def _expected(self) -> Floats:
        """The original's output for the held-out text. It is quick, and meets any bad weight."""
        return self._model.run(self._source.tensors, self._texts.held_out, "checking")

    def _matrix_shapes(self) -> dict[str, tuple[int, ...]]:
        changes = self._choices.changes
        return {
            name: swap_last_two(t.shape) if name in changes and changes[name].transpose else t.shape
            for name, t in self._source.tensors.items()
            if len(t.shape) >= 2
        }

    def fit(self, limit: int, size_of: Callable[[Changes], int]) -> Choices:
        """Choose types for which `size_of` is within the limit, starting from those for q8_0."""
        try:
            model = self._model
        except UnsupportedModelError:
            model = None
            self._source.notices.tell(
                "the runtime cannot run this model, so its types were chosen by the weights' "
                "errors, and not by their effect on the output"
            )
        names = [model.embedding, *chain(*model.matrices)] if model else self._source.tensors
        menus = Candidates(self._source, self._choices, names, self._pipeline)
        menus.check_reachable(limit, size_of)
        with threadpool_limits(1, "blas"):
            measured = None
            if model:
                windows, groups = self._texts.calibration, list(menus.options)
                measured = measure_sensitivities(model, windows, groups, menus.free)
            for guides in self._guides(menus.free, "trying types"):
                menus.estimate(guides, measured)
        return Choices(dict(menus.best(limit, size_of)), self._choices.unquantized)

    def round(self, changes: Changes) -> dict[str, Tensor]:
        """Return the tensors that can be rounded better than plainly. Tied ones stay tied."""
        wanted, tensors = _to_blocks(changes), self._source.tensors
        if self._importance is None:
            with threadpool_limits(1, "blas"):
                rounded = self._round_by_text(wanted)
        else:
            rounded = self._round_by_importance(wanted, self._importance)
        by_origin = {(tensors[name], wanted[name]): new for name, new in rounded.items()}
        origins = {name: (tensors[name], choice) for name, choice in wanted.items()}
        return {name: by_origin[origin] for name, origin in origins.items() if origin in by_origin}

    def assess(self, converted: Source) -> Closeness | None:
        """Compare the result with the original on the text that was held out."""
        if self._importance is not None:
            return None
        model = self._model
        found = model.run(converted.tensors, self._texts.held_out, "comparing")
        original, ours = (model.network(model.load(s.tensors)) for s in (self._source, converted))
        return closeness(original, self._expected, [(ours, found)])[0]

    def _guides(self, wanted: Changes, title: str) -> Iterator[Statistics]:
        if self._importance is None:
            return observe(self._model, self._texts.calibration, wanted, title)
        shapes, known = self._matrix_shapes(), self._importance
        guides = {name: [InputStatistics()] * math.prod(shapes[name][:-2]) for name in wanted}
        for name in wanted.keys() & known:
            guides[name] = [
                InputStatistics(row) for row in known[name].reshape(-1, shapes[name][-1])
            ]
        return iter([guides])

    def _round_by_text(self, wanted: Changes) -> dict[str, Tensor]:
        source, pipeline = self._source, self._pipeline
        rounded: dict[str, Tensor] = {}
        self._check_space(wanted)
        _ = self._expected
        folder, unsure = pipeline.scratch_folder(), Fallbacks(self._model)
        for stage, guides in enumerate(self._guides(wanted, "calibrating")):
            rounded |= round_tensors(source, wanted, guides, folder / str(stage), pipeline)
            unsure.count(guides)
        tokens = counted(sum(map(len, self._texts.calibration)), "token")
        origin = "of the text" if self._from_file else "that the model wrote"
        source.notices.tell(f"calibrated on {tokens} {origin}", *unsure.notices())
        return rounded

    def _round_by_importance(
        self, wanted: Changes, importance: Mapping[str, Array]
    ) -> dict[str, Tensor]:
        tensors = self._source.tensors
        rounded = {
            name: quantize_by_importance(tensors[name], dtype, importance[name], transpose=flip)
            for name, (dtype, flip) in wanted.items()
            if name in importance
        }
        covered = {tensors[name] for name in rounded}
        if others := [name for name in wanted if tensors[name] not in covered]:
            self._source.notices.tell(
                f"the importance matrix has no entry for {some_tensors(others)}: rounded plainly"
            )
        if unseen := sum(int(np.sum(~importance[name].any(-1))) for name in rounded):
            self._source.notices.tell(
                f"the importance matrix saw no tokens for {unseen:,} of the experts' matrices: "
                "rounded plainly"
            )
        return rounded


def _to_blocks(changes: Changes) -> dict[str, Choice]:
    return {name: choice for name, choice in changes.items() if choice.dtype.has_blocks}
