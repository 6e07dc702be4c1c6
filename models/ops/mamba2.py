"""Mamba-2: a state for each head that decays at a rate which the token sets."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ...format.errors import FormatError
from ..family import Config
from ..moves import LogOfNegative, Reshape
from ..roles import Role
from . import Op, Recurrent, Weight
from .gated_delta import recurrent_floats
from .short_convolution import MAX_TAPS, kernel

# transformers 5 saves infinity as an object.
_INFINITIES = float("inf"), {"__float__": "Infinity"}, 1e308  # JSON has no one way to write it
UNLIMITED_STEPS = {"time_step_limit": tuple([0, limit] for limit in _INFINITIES)}


@dataclass(frozen=True)
class Mamba2(Op):
    KIND = "mamba2"
    GGUF_KEYS: ClassVar = {
        "mamba_d_conv": "ssm.conv_kernel",
        "mamba_d_state": "ssm.state_size",
        "mamba_n_groups": "ssm.group_count",
        "mamba_n_heads": "ssm.time_step_rank",
    }

    heads: int
    head_width: int
    groups: int  # of heads that share B and C, and that are normalised together
    state_width: int
    taps: int

    @classmethod
    def of(cls, config: Config) -> Self:
        keys = ("n_heads", "d_head", "n_groups", "d_state")
        heads, head_width, groups, state_width = (config.count(f"mamba_{key}") for key in keys)
        if heads % groups:
            raise FormatError(
                f"{heads} heads do not make {groups} groups; mend the model's settings"
            )
        return cls(
            heads, head_width, groups, state_width, config.count("mamba_d_conv", limit=MAX_TAPS)
        )

    @property
    def channels(self) -> int:
        """Those of x, B and C together."""
        return self.heads * self.head_width + 2 * self.groups * self.state_width

    def tensors(self, width: int) -> dict[Role, Weight]:
        inner = self.heads * self.head_width
        column = Weight((self.heads,), "vector", gguf=(Reshape((self.heads,), (self.heads, 1)),))
        by_group = Reshape((inner,), (self.groups, inner // self.groups))
        return {
            Role.SSM_IN: Weight((inner + self.channels + self.heads, width), "matrix", "in"),
            Role.SSM_CONVOLUTION: kernel(self.channels, self.taps),
            Role.SSM_STEP_BIAS: Weight((self.heads,), "vector"),
            Role.SSM_A: column._replace(hugging_face=(LogOfNegative(),)),
            Role.SSM_D: column,
            Role.SSM_NORM: Weight((inner,), "norm", gguf=(by_group,)),
            Role.SSM_OUT: Weight((width, inner), "matrix", "out"),
        }

    def state(self, width: int) -> Recurrent:
        past = (self.taps - 1) * self.channels
        return recurrent_floats(self.heads, self.state_width, self.head_width, past)
