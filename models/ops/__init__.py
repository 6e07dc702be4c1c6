"""The kinds of op that a block can have: a module each, with a file of the same name in the C.

An op is a frozen dataclass. The C reads its fields by their names, with its weights beside them:
each `Weight.input` as one projection, and any other weight under its role's name in lower case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from ..moves import Interleave, Moves
from ..roles import Role


class Weight(NamedTuple):
    """One of a model's tensors. A matrix is (outputs, inputs), and a kernel (channels, taps)."""

    shape: tuple[int, ...]  # of one expert, if there are experts
    kind: Literal["matrix", "table", "norm", "vector", "kernel"]
    input: str = ""  # the matrices of an op that multiply the same input have the same word here
    experts: int = 0
    is_delicate: bool = False  # a small matrix or table whose errors cost much
    is_optional: bool = False
    heads: int = 0  # if each head has a matrix of its own, which is multiplied as GGUF stores it
    hugging_face: Moves = ()  # how checkpoints store it
    gguf: Moves = ()
    other_order: Interleave | None = None  # if GGUF or Meta reorder the op, which then runs so

    @property
    def is_quantizable(self) -> bool:
        """llama.cpp takes all other weights, and every bias, only as f32."""
        return self.kind in ("matrix", "table") and not self.is_delicate


class Pages(NamedTuple):
    """Keys and values, for each position that the op can still see."""

    heads: int
    key_width: int
    value_width: int
    window: int | None


class Recurrent(NamedTuple):
    """Floats that stand for all that has been read, and so cannot be cut back."""

    floats: int


class Borrowed(NamedTuple):
    """The keys and values that an earlier layer keeps."""

    layer: int


class Op:
    """What a block does between its norms."""

    KIND: ClassVar[str]  # its name in the C, if it runs
    # The roles of the norms around it, where a family has them: of the input, the output, the sum.
    NORMS: ClassVar[tuple[Role, Role, Role]] = (
        Role.ATTENTION_NORM,
        Role.POST_ATTENTION_NORM,
        Role.ATTENTION_SUM_NORM,
    )
    # GGUF's key for each of the config's. A family has those whose config key it reads.
    GGUF_KEYS: ClassVar[dict[str, str]]

    def tensors(self, width: int) -> dict[Role, Weight]:
        """Return its weights, unfused, in a model of this width."""
        raise NotImplementedError

    def model_tensors(self, width: int, vocabulary: int) -> dict[Role, Weight]:
        """Return the weights before the first layer that all ops of its kind draw on."""
        return {}

    def unused_roles(self) -> tuple[Role, ...]:
        """Return the weights that checkpoints may have for it, and that nothing uses."""
        return ()

    def state(self, width: int) -> Pages | Recurrent | Borrowed | None:
        return None

    def carried(self, layer: int) -> tuple[object, int] | None:
        """Name and count the floats that each row carries beside the stream for it."""
        return None


@dataclass(frozen=True)
class Block:
    """x = sum_scale * sum_norm(x + residual_scale * output_norm(op(input_norm(x))))"""

    op: Op
    input_norm: Role | None = None
    output_norm: Role | None = None
    sum_norm: Role | None = None
    residual_scale: float = 1.0
    sum_scale: Role | None = None
    output_epsilon: float | None = None  # if that norm's is not the model's

    def tensors(self, width: int) -> dict[Role, Weight]:
        norms = filter(None, (self.input_norm, self.output_norm, self.sum_norm))
        scale = {self.sum_scale: Weight((1,), "vector")} if self.sum_scale else {}
        return self.op.tensors(width) | dict.fromkeys(norms, Weight((width,), "norm")) | scale


Layer = Sequence[Op | Block]  # an op stands for a block with the usual norms around it
