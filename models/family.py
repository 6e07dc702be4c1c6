"""The record that says how a family of models differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .roles import Role

Config = Mapping[str, Any]


@dataclass(frozen=True)
class GgufForm:
    """How llama.cpp stores and runs a family."""

    architecture: str
    adjacent_pairs: bool = False  # RoPE turns rows 2i and 2i + 1 together, so Q and K are permuted
    modules: Mapping[Role, str] = field(default_factory=dict)  # names other than the role's value
    biases: frozenset[Role] = frozenset({Role.QUERY, Role.KEY, Role.VALUE})  # those it can add
    rope_tensors: tuple[str, ...] = ()  # the kinds of RoPE whose divisors it reads from tensors
    window_period: int | None = None  # each nth layer sees everything; None if it has no windows
    ignores_window: bool = False  # files state a window, but llama.cpp attends to everything
    renormalizes: bool = True  # whether the chosen experts' weights are made to add up to 1
    needs_head: bool = False  # it cannot multiply by the embedding instead
    takes_head: bool = True
    free_head_width: bool = True  # False if the heads together must be as wide as the model
    # With this many layers it scales scores by width / heads, in place of the head's width.
    layers_scaled_by_width: int | None = None
    # Returns the architecture's keys as llama.cpp's converter writes them, given another tool's.
    mend: Callable[[dict[str, Any]], dict[str, Any]] = lambda keys: keys


@dataclass(frozen=True, eq=False)
class Family:
    model_type: str
    classes: tuple[str, ...]  # transformers' classes that are this model; the first is written
    gguf: GgufForm
    # Hugging Face's name for each weight, less `prefix`. An expert's has "{expert}" if each one is
    # a tensor of its own. The roles that are listed are the modules that the family has.
    names: Mapping[Role, str]
    # Every key of config.json that the family reads, under Llama's name for it, with the value
    # that transformers assumes if it is absent.
    defaults: Config
    config_keys: Mapping[str, str] = field(default_factory=dict)  # Llama's key: this family's
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # key: the values covered
    prefix: str = "model."  # of every name but the head's
    stacked_names: Mapping[Role, str] = field(default_factory=dict)  # a mixture in transformers 5
    biases: frozenset[Role] = frozenset()  # those that it has whatever the config says
    slides: Callable[[Config, int], bool] | None = None  # whether a layer has the sliding window
    layer_norm: bool = False  # norms subtract the mean and have a bias; otherwise they are RMS
    norms_add_one: bool = False  # Hugging Face stores each norm's weight less one
    norms_span_heads: bool = False  # the norms of Q and K are over all heads at once, not each
    scales_embedding: bool = False  # by the square root of the width
    conv1d: bool = False  # Hugging Face stores the layers' matrices as (inputs, outputs)
    causal: bool = True
    other_parts: tuple[str, ...] = ()  # modules that a checkpoint may hold besides this model

    def __repr__(self) -> str:
        return self.model_type
