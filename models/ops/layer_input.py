"""Gemma 4's per-layer inputs: each layer gates its own slice of a second embedding."""

from dataclasses import dataclass
from typing import ClassVar

from ..roles import Role
from . import Op, Weight


@dataclass(frozen=True)
class LayerInput(Op):
    KIND = "layer_input"
    GGUF_KEYS: ClassVar = {"hidden_size_per_layer_input": "embedding_length_per_layer_input"}

    layers: int
    inner_width: int
    activation: str

    def tensors(self, width: int) -> dict[Role, Weight]:
        return {
            Role.LAYER_INPUT_GATE: Weight((self.inner_width, width), "matrix", "in"),
            Role.LAYER_INPUT_OUT: Weight((width, self.inner_width), "matrix", "out"),
        }

    def model_tensors(self, width: int, vocabulary: int) -> dict[Role, Weight]:
        slices = self.layers * self.inner_width
        return {
            Role.LAYER_INPUT_TABLE: Weight((vocabulary, slices), "table"),
            Role.LAYER_INPUT_PROJECTION: Weight((slices, width), "matrix"),
            Role.LAYER_INPUT_NORM: Weight((self.inner_width,), "norm"),
        }

    def carried(self, layer: int) -> tuple[object, int]:
        return Role.LAYER_INPUT_TABLE, self.layers * self.inner_width
