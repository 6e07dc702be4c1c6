"""Telling the user which matrices saw too few tokens for error feedback."""

from collections import Counter

from ...models.ops.mixture import Mixture
from ...models.roles import Role
from ..reports.notices import some_tensors
from .guides import Guides
from .layerwise import Layerwise


class Fallbacks:
    def __init__(self, model: Layerwise) -> None:
        self._model = model
        self._experts: dict[tuple[int | None, int], str] = {}  # by layer: the worst method
        self._matrices: list[str] = []

    def count(self, guides: Guides) -> None:
        for name, slabs in guides.items():
            slot = self._model.source.roles.slots.get(name)
            if slot is None or slot.role is Role.EMBEDDING:
                continue
            for expert, guide in zip(self._model.experts_in(name), slabs, strict=True):
                if guide.moments is None and expert is None:
                    self._matrices.append(name)
                elif guide.moments is None and expert is not None:
                    is_plain = guide.importance is None
                    self._experts[slot.layer, expert] = "plain" if is_plain else "diagonal"

    def notices(self) -> list[str]:
        found, total = [], sum(op.experts for op in self._model.spec.ops(Mixture).values())
        if total and not self._experts:
            found.append("every expert saw enough tokens for error feedback; 0 fell back")
        elif self._experts:
            methods = Counter(self._experts.values())
            found.append(
                f"{len(self._experts):,} of {total:,} experts saw too few tokens for error "
                f"feedback: {methods['diagonal']:,} fell back to the diagonal of their "
                f"statistics, and {methods['plain']:,} to plain rounding"
            )
        if self._matrices:
            found.append(
                f"the text is too short for error feedback in {some_tensors(self._matrices)}, so "
                "only the diagonal of the statistics was used; a longer one gives a closer model"
            )
        return found
