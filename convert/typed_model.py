"""A model with a type chosen for each tensor, and the passes over its weights that those need."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..format.dtypes import Q8_0
from .marian.preparing import accuracy_warnings, add_alphas, choose_alphas
from .quantizing.applying import apply_types, measure
from .quantizing.conventions import conventions_of
from .quantizing.options import TypeOptions
from .quantizing.policy import Choice, choose_types
from .reports.divergence import Closeness
from .running.pipeline import Pipeline
from .steps.prequantized import keep_packed_weights, repack_weights
from .tensors import Source

if TYPE_CHECKING:
    from .calibration.calibration import Calibration


class TypedModel:
    """Make one, then `prepare` it, then `finish` it. A `draft` can be had at any time."""

    def __init__(self, source: Source, options: TypeOptions, target: str, near: Path) -> None:
        """Temporary files go beside `near`."""
        source, alphas = add_alphas(
            source, None if options.alphas is None else Path(options.alphas), near
        )
        self.choices = choose_types(
            source,
            conventions_of(source, target),
            Q8_0.name if options.size else options.dtype,  # a size is reached downwards from q8_0
            options.patterns,
            has_importance=bool(options.calibration),
        )
        keep_packed_weights(source, self.choices)
        if not options.size:
            must_choose = target == "gguf" and not options.dtype
            source = repack_weights(source, self.choices, choose_type=must_choose)
        self.source, self._options = source, options
        self._alphas = choose_alphas(source, self.choices.changes, alphas, near)
        self._largest: dict[str, float] = {}
        self._calibration: Calibration | None = None
        self.quality: Closeness | None = None

    @property
    def notices(self) -> list[str]:
        calibrated = self._calibration.notices if self._calibration else []
        return self.source.notices + self.choices.notices + calibrated

    @property
    def warnings(self) -> list[str]:
        """Those that are known so far; finishing may add more."""
        return [
            *self.source.warnings,
            *self.choices.warnings,
            *accuracy_warnings(self.source, self.choices.changes),
        ]

    def draft(self) -> Source:
        """Give tensors of the right types and shapes, which is enough to plan sizes."""
        return self._draft(self.choices.changes)

    def prepare(self, pipeline: Pipeline, size_of: Callable[[Source], int]) -> None:
        """Check what calibration needs and, if a size was asked for, choose the types that fit."""
        options = self._options
        if not options.calibration:
            return
        from .calibration.calibration import Calibration  # it brings in the runtime

        self._calibration = Calibration(
            self.source, self.choices, pipeline, options.calibrate, options.imatrix, options.size
        )
        if options.size:
            self.choices = self._calibration.fit(
                options.size, lambda changes: size_of(self._draft(changes))
            )

    def finish(self, pipeline: Pipeline) -> Source | None:
        """Read the weights where their types need it. Give None if the draft was final."""
        changes, calibration = self.choices.changes, self._calibration
        self._largest = measure(self.source, changes, pipeline)
        if not (self._largest or calibration):
            return None
        rounded = calibration.round(changes) if calibration else {}
        typed = apply_types(self.source, changes, self._largest, self._alphas, rounded)
        self.quality = calibration.assess(typed) if calibration else None
        return typed

    def _draft(self, changes: Mapping[str, Choice]) -> Source:
        return apply_types(self.source, changes, {}, self._alphas)
