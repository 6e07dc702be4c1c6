"""Qwen's linear attention: a state for each head that decays, and that the delta rule corrects."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ...format.errors import FormatError
from ...native.runtime import RECURRENCE_TILE
from ..family import Config
from ..moves import Interleave, LogOfNegative
from ..roles import Role
from . import Op, Recurrent, Weight
from .short_convolution import MAX_TAPS, kernel


def recurrent_floats(heads: int, key_width: int, value_width: int, past_inputs: int) -> Recurrent:
    """Count the state of the heads, in whole tiles, and of the convolution before them."""
    padded = -(-value_width // RECURRENCE_TILE) * RECURRENCE_TILE
    return Recurrent(heads * key_width * padded + past_inputs)


@dataclass(frozen=True)
class GatedDelta(Op):
    KIND = "gated_delta"
    GGUF_KEYS: ClassVar = {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_value_head_dim": "ssm.state_size",  # llama.cpp has one width for both
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    @classmethod
    def of(cls, config: Config) -> Self:
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, value_heads, key_width, value_width = (config.count(f"linear_{k}") for k in keys)
        if value_heads % key_heads:
            raise FormatError(
                f"{value_heads} value heads cannot share {key_heads} key heads; mend the model's "
                "settings"
            )
        taps = config.count("linear_conv_kernel_dim", limit=MAX_TAPS)
        return cls(key_heads, value_heads, key_width, value_width, taps)

    @property
    def channels(self) -> int:
        """Those of the queries, the keys and the values together."""
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    def tensors(self, width: int) -> dict[Role, Weight]:
        heads, values = self.value_heads, self.value_heads * self.value_width
        # The value heads of each key head lie together. The other order takes one of each in turn.
        group = heads // self.key_heads
        by_head = Interleave((group,) * self.key_heads, group)
        by_value = replace(by_head, sizes=(group * self.value_width,) * self.key_heads)
        by_channel = replace(by_value, start=self.channels - values)
        for_heads = Weight((heads,), "vector", other_order=replace(by_head, axis=-1))
        return {
            Role.QKV: Weight((self.channels, width), "matrix", "in", other_order=by_channel),
            Role.ATTENTION_GATE: Weight((values, width), "matrix", "in", other_order=by_value),
            Role.SSM_BETA: Weight((heads, width), "matrix", "in", other_order=by_head),
            Role.SSM_ALPHA: Weight((heads, width), "matrix", "in", other_order=by_head),
            Role.SSM_CONVOLUTION: kernel(self.channels, self.taps)._replace(other_order=by_channel),
            Role.SSM_STEP_BIAS: for_heads,
            Role.SSM_A: for_heads._replace(hugging_face=(LogOfNegative(),)),
            Role.SSM_NORM: Weight((self.value_width,), "norm"),
            Role.SSM_OUT: Weight(
                (width, values), "matrix", "out", other_order=replace(by_value, axis=-1)
            ),
        }

    def state(self, width: int) -> Recurrent:
        past = (self.taps - 1) * self.channels
        return recurrent_floats(self.value_heads, self.key_width, self.value_width, past)
