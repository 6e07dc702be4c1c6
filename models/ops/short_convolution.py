"""LFM's short convolution: project to B, C and x, and give C * convolution(B * x)."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ..family import Config
from ..moves import Reshape
from ..roles import Role
from . import Op, Recurrent, Weight

MAX_TAPS = 1024  # far above any real model's


def kernel(channels: int, taps: int) -> Weight:
    """Return the weight of a causal convolution that keeps its channels apart."""
    shape = channels, taps
    return Weight(shape, "kernel", hugging_face=(Reshape(shape, (channels, 1, taps)),))


@dataclass(frozen=True)
class ShortConvolution(Op):
    KIND = "short_convolution"
    GGUF_KEYS: ClassVar = {"conv_L_cache": "shortconv.l_cache"}

    taps: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.count("conv_L_cache", limit=MAX_TAPS))

    def tensors(self, width: int) -> dict[Role, Weight]:
        return {
            Role.SHORT_CONVOLUTION_IN: Weight((3 * width, width), "matrix", "in"),
            Role.SHORT_CONVOLUTION: kernel(width, self.taps),
            Role.SHORT_CONVOLUTION_OUT: Weight((width, width), "matrix", "out"),
        }

    def state(self, width: int) -> Recurrent:
        return Recurrent((self.taps - 1) * width)
