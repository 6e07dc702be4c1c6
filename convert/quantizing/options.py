"""What the user asked of the types, checked before any input is opened."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...format.container import StrPath
from .mixes import MIXES
from .type_names import DTYPE_NAMES, canonical, checked_name


@dataclass
class TypeOptions:
    dtype: str | None  # a type or a mix
    patterns: Mapping[str, str]  # glob: type
    alphas: StrPath | None
    calibrate: StrPath | None
    imatrix: StrPath | None
    size: int | None  # bytes

    def __post_init__(self) -> None:
        self.dtype = checked_name(self.dtype, DTYPE_NAMES) if self.dtype else None
        if self.size and self.dtype:
            raise ValueError(
                "--size chooses the types itself; leave out --dtype, or use --tensor-type"
            )
        if self.imatrix is not None and self.calibrate is not None:
            raise ValueError("--calibrate gathers all that --imatrix gives, and more; use only one")

    @property
    def mix_name(self) -> str | None:
        mix = MIXES.get(self.dtype or "")
        return mix.name if mix and mix.is_llamas else None

    @property
    def main_type(self) -> str | None:
        return MIXES[self.dtype].base if self.dtype in MIXES else self.dtype

    @property
    def asked_for(self) -> list[str]:
        """The names of the tensor types that the output must hold."""
        main = "q8_0" if self.size else self.main_type
        return [*filter(None, [main]), *map(canonical, self.patterns.values())]

    @property
    def calibration(self) -> str | None:
        """The source of the statistics that guide the rounding, as the provenance names it."""
        if self.imatrix is not None:
            return "imatrix"
        if self.calibrate is None:
            return "self" if self.size else None
        return "self" if self.calibrate == "self" else "text"
