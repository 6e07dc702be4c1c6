"""An opened input: its tensors, what travels with them, and the model that they make."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..format.dtypes import F32, Array
from ..format.errors import FormatError, printable
from ..format.inputs import InputFile
from ..format.lazy import cached_property
from ..models.binding import Binding, naming_of, recognise
from ..models.guessing import TensorRoles
from ..models.naming import Naming
from .arrays.reader import Reader
from .tensors import Tensor, cast


@dataclass
class Notices:
    """All that a conversion has to say."""

    told: list[str] = field(default_factory=list)  # what a step did
    warnings: list[str] = field(default_factory=list)

    def tell(self, *messages: str) -> None:
        self.told += map(printable, messages)

    def warn(self, *messages: str) -> None:
        self.warnings += messages

    def caution(self, *messages: str) -> None:
        """Say how the output falls short of the input. That is a notice and a warning."""
        self.told += messages
        self.warnings += messages


@dataclass
class Source:
    path: Path
    format: str  # for people: "PyTorch zip", "GGUF", …
    files: list[InputFile]  # every file that it was read from
    tensors: dict[str, Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON
    assets: dict[str, bytes] = field(default_factory=dict)  # file name: content
    left_out: list[str] = field(default_factory=list)  # e.g. "optimizer (12 tensors)"
    notices: Notices = field(default_factory=Notices)  # shared by all that is made from it
    lacks: list[str] = field(default_factory=list)  # why it is only a piece of a model
    adapter_beside: Path | None = None  # the folder of one that transformers would apply
    model_card: bytes = b""  # README.md, from which the name and licence are taken
    hub_name: str | None = None  # "org/name", if it came from the hub
    hub_revision: str | None = None  # the commit that was downloaded
    dtype: str | None = None  # the type that the file announces, if it does
    # Integrity checks other than the regions' CRCs; run before any tensor is read.
    verify: Callable[[], None] = lambda: None
    # These three are set when it is arranged for a target.
    bound: Binding | None = None  # of a known model, under its new names
    origins: Mapping[str, list[str]] = field(default_factory=dict)  # new name: the input's
    fixed: frozenset[str] = frozenset()  # tensors whose type the target leaves no choice of

    def given_name(self, name: str) -> str:
        """Return the input's name for a tensor, unless that was made of several."""
        first, *others = self.origins.get(name, [name])
        return name if others else first

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.model_shape for name, tensor in self.tensors.items()}

    @cached_property
    def naming(self) -> Naming | None:
        """That of a known family, whatever its config and tensors."""
        return (
            self.bound.naming if self.bound else naming_of(self.tensors, self.assets, self.metadata)
        )

    @cached_property
    def binding(self) -> Binding:
        """Raises FormatError unless it is a whole model of a known family."""
        return self.bound or self._recognise()

    @cached_property
    def roles(self) -> TensorRoles:
        """What each tensor is for: known from the binding or, failing that, guessed."""
        binding = None
        with suppress(FormatError):
            binding = self.binding if self.naming else None
        return TensorRoles(self.shapes, self.assets, self.path, self.naming, binding)

    def floats(self, name: str) -> Array:
        """Read all of a small tensor."""
        array = cast(self.tensors[name], F32).array
        with Reader() as reader:
            return array.read(tuple(slice(0, length) for length in array.shape), reader)

    def read_vector(self, name: str) -> list[float]:
        return list(map(float, self.floats(name)))

    def _recognise(self) -> Binding:
        binding = recognise(self.shapes, self.assets, self.metadata, self.path, self.read_vector)
        for name in binding.names.values():
            dtype = self.tensors[name].dtype
            if dtype.is_plain and not dtype.is_float:
                raise FormatError(
                    f"{self.path}: '{name}' is {dtype}, not floating point; "
                    "start from the float model"
                )
        return binding
