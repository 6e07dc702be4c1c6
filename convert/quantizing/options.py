"""What the user asked of the types and of calibration, checked before any input is opened."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...format.container import StrPath
from ...format.dtypes import BF16, DTYPES, F16, F32
from .mixes import MIXES

BUILTIN, SELF = "builtin", "self"  # the texts that --calibrate takes by name
RUNTIME, TORCH = ENGINES = ("runtime", "torch")

KEEP = "keep"  # in --tensor-type: as the tensor came
TYPE_NAMES = (F32.name, F16.name, BF16.name, *(t.name for t in DTYPES.values() if t.producible))
DTYPE_NAMES = tuple(dict.fromkeys((*TYPE_NAMES, *MIXES)))  # what --dtype takes
# How torch, numpy and transformers spell the float types.
_ALIASES = {
    **dict.fromkeys(["fp32", "float32", "float"], F32.name),
    **dict.fromkeys(["fp16", "float16", "half"], F16.name),
    **dict.fromkeys(["bfloat16", "bfp16"], BF16.name),
}
_SPELLINGS = {name.lower(): name for name in (*DTYPE_NAMES, KEEP)} | _ALIASES


def canonical(name: str) -> str:
    """Return our spelling of a type or mix in any letter case; any other text stays as it is."""
    return _SPELLINGS.get(str(name).lower().removeprefix("torch.").replace("-", "_"), name)


def checked_name(name: str, known: tuple[str, ...]) -> str:
    if canonical(name) not in known:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(known)}")
    return canonical(name)


@dataclass(frozen=True)
class CalibrationOptions:
    """Files that have the same ones can share a calibration."""

    calibrate: StrPath | None  # BUILTIN, SELF or a text file
    imatrix: StrPath | None
    engine: str
    device: str | None
    work_dir: StrPath | None
    refine: bool = False

    def __post_init__(self) -> None:
        if self.imatrix is not None and self.calibrate is not None:
            raise ValueError("--calibrate gathers all that --imatrix gives, and more; use only one")
        if self.imatrix is not None and self.refine:
            raise ValueError("--refine runs the model on a text; use --calibrate, not --imatrix")
        if self.engine not in ENGINES:
            raise ValueError(f"unknown engine {self.engine!r}; use {' or '.join(ENGINES)}")
        if self.device not in (None, "cpu") and self.engine == RUNTIME:
            raise ValueError(
                f"the runtime has only the device 'cpu', not {self.device!r}; add --engine torch"
            )

    @property
    def kind(self) -> str | None:
        """The source of the statistics that was asked for, as the provenance names it."""
        if self.imatrix is not None:
            return "imatrix"
        if self.calibrate is None or self.calibrate in (BUILTIN, SELF):
            return None if self.calibrate is None else str(self.calibrate)
        return "text"

    def check_unused(self) -> None:
        """Refuse the flags that only matter if the model is run."""
        used = {
            "--engine": self.engine != RUNTIME,
            "--device": self.device,
            "--work-dir": self.work_dir,
        }
        for flag in filter(used.__getitem__, used):
            raise ValueError(
                f"{flag} is only for running the model; add --calibrate builtin or --size, or "
                "leave it out"
            )


@dataclass
class TypeOptions:
    dtype: str | None  # a type or a mix
    patterns: Mapping[str, str]  # glob: type
    size: int | None  # bytes

    def __post_init__(self) -> None:
        self.dtype = checked_name(self.dtype, DTYPE_NAMES) if self.dtype else None
        if self.size and self.dtype:
            raise ValueError(
                "--size chooses the types itself; leave out --dtype, or use --tensor-type"
            )

    @property
    def mix_name(self) -> str | None:
        mix = MIXES.get(self.dtype or "")
        return mix.name if mix and mix.is_llamas else None

    @property
    def main_type(self) -> str | None:
        return MIXES[self.dtype].base if self.dtype in MIXES else self.dtype

    @property
    def needing_importance(self) -> str | None:
        """Name a mix or a type that was asked for and that is only made with calibration."""
        if self.dtype in MIXES and MIXES[self.dtype].needs_importance:
            return self.dtype
        return next((t for t in self.asked_for if t in DTYPES and DTYPES[t].needs_importance), None)

    @property
    def asked_for(self) -> list[str]:
        """The names of the tensor types that the output must hold."""
        main = "q8_0" if self.size else self.main_type
        return [*filter(None, [main]), *map(canonical, self.patterns.values())]
