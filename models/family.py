"""The record of a family of models, and one model's config in terms that all families share."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from .roles import ATTENTION, FEED_FORWARD, QKV, Role, unfused
from .rope import ROPE_TENSORS, Rope
from .values import Values

if TYPE_CHECKING:
    from .moves import Moves
    from .ops import Layer

Json = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
# How a format stores a role's weight, given its op.
OwnMoves = Mapping[Role, Callable[[Any], "Moves"]]
# In a config's "layer_types".
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
CLASSIFIER_CLASS = "ForSequenceClassification"  # how the name of such a class ends
RANK = "rank"  # the pooling of a model that gives a text a score
POOLING_CODES = {"mean": 1, "cls": 2, "lasttoken": 3, RANK: 4}  # in GGUF
MTP_LAYERS = "num_nextn_predict_layers"  # set by the tensors, since configs often overstate it


@dataclass(frozen=True, kw_only=True)
class Config(Values):
    """A model's settings, whichever file they came from.

    `table` has the keys that its family reads, under Llama's names for them, with no size left
    implied. What files spell in many ways has a field of its own.
    """

    family: "Family"
    ropes: Mapping[str, Rope]  # for FULL and SLIDING layers; empty if the family has no RoPE
    biases: frozenset[Role]  # in terms of unfused roles
    pooling: str | None = None  # of an embedding model: "mean", "cls", "lasttoken", "max", …

    @property
    def layer_types(self) -> list[str]:
        kinds: list[str] = self.table["layer_types"]
        return kinds

    @property
    def labels(self) -> list[str]:
        """Those of a classifier's outputs."""
        return list(self.table.get("id2label", {}).values())

    def changed(self, **entries: Any) -> "Config":
        return replace(self, table={**self.table, **entries})


@dataclass(frozen=True)
class Architecture:
    """How GGUF stores a family, and how llama.cpp runs it. Keys lack the architecture's prefix."""

    name: str
    reorders: tuple[type, ...] = ()  # the ops whose weights it has in their `Weight.other_order`
    modules: Mapping[Role, str] = field(default_factory=dict)  # names other than the role's value
    fused: frozenset[Role] = frozenset({Role.QKV})  # they stay fused if the family has them so
    moves: OwnMoves = field(default_factory=dict)
    biases: frozenset[Role] = QKV  # those that llama.cpp can add
    rope_tensors: tuple[str, ...] = ()  # the kinds of RoPE whose divisors it reads from tensors
    window_period: int | None = None  # each nth layer sees everything; None if it has no windows
    lists_windows: bool = False  # it must be told of each layer whether it slides
    head: Literal["optional", "required", "never"] = "optional"  # otherwise the embedding serves
    free_head_width: bool = True  # False if the heads together must be as wide as the model
    ranks: bool = False  # it applies a classifier
    has_dense_layers: bool = False  # it applies two of sentence-transformers' after pooling
    keys: Mapping[str, str] = field(default_factory=dict)  # config key: its own key for that
    assumes: Json = field(default_factory=dict)  # config entries that hold unless a key says more
    # Tells this family's keys from those of the others that share the architecture.
    claims: Callable[[Json], bool] = lambda keys: True
    # Returns the keys as llama.cpp's converter writes them, given another tool's.
    mend: Callable[[dict[str, Any]], dict[str, Any]] = lambda keys: keys
    # These two return what the ops' tables of keys do not: config entries, and keys or None.
    read: Callable[[Values, Shapes], Json] = lambda keys, shapes: {}
    write: Callable[[Config], Json] = lambda config: {}
    # Matches the vectors that hold settings and not weights. To those two, they are keys.
    setting_vectors: str = "(?!)"
    # Says where llama.cpp will do otherwise than the model, though the file is right.
    caveats: Callable[[Config], list[str]] = lambda config: []

    def holds_settings(self, tensor: str) -> bool:
        return tensor in ROPE_TENSORS or bool(re.fullmatch(self.setting_vectors, tensor))


@dataclass(frozen=True, eq=False)
class Family:
    model_type: str
    classes: tuple[str, ...]  # transformers' classes that are this model; the first is written
    gguf: Architecture
    # Hugging Face's name for each weight, less `prefix`. An expert's has "{expert}" if each one is
    # a tensor of its own.
    names: Mapping[Role, str]
    # Every key of config.json that the family reads, under Llama's name for it, with the value
    # that transformers assumes if it is absent.
    defaults: Json
    layers: Callable[[Config], Iterable["Layer"]]

    # Llama's key: this family's spellings. Of several the first counts, and the last is written.
    config_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # key: the values covered
    fits: Callable[[Json], bool] = lambda config: True  # among the families of one `model_type`
    # These two replace entries of config.json, as it is read and as it is written.
    mend: Callable[[Values], Json] = lambda config: {}
    spell: Callable[[Config], Json] = lambda config: {}
    settle: Callable[[Values], Json] = lambda config: {}  # works out entries from the others
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # those that it can have
    layer_type: Callable[[Values, int], str] = lambda config, layer: FULL  # unless they are listed
    local_rope: str | None = None  # the key of the base, if sliding layers have their own RoPE
    # The "rope_parameters" of a config that has none. With these, that key is the one written.
    usual_rope: Json | None = None
    rope_keys: tuple[str, ...] = ()  # of `defaults`, which config.json has among those parameters
    mend_rope: Callable[[Values, int], Json] = lambda parameters, width: {}
    mtp_layer: Callable[[Config], "Layer"] | None = None  # if its checkpoints may have one
    biases: frozenset[Role] = frozenset()  # those that it has whatever the config says
    bias_keys: Mapping[str, frozenset[Role]] = field(  # and those that a key switches on
        default_factory=lambda: {"attention_bias": ATTENTION, "mlp_bias": FEED_FORWARD}
    )

    prefix: str = "model."  # of every name but the head's
    stacked_names: Mapping[Role, str] = field(default_factory=dict)  # transformers 5's own
    loads_only_stacked: bool = False  # transformers would leave numbered experts out
    transposed: frozenset[Role] = frozenset()  # Hugging Face stores these as (inputs, outputs)
    maybe_transposed: frozenset[Role] = frozenset()  # and these, if only that fits their shapes
    moves: OwnMoves = field(default_factory=dict)
    norms_add_one: bool = False  # Hugging Face stores each norm's weight less one
    plain_norms: frozenset[Role] = frozenset()  # but for these
    unweighted_norms: frozenset[Role] = frozenset()  # it applies these, and stores nothing for them
    other_parts: tuple[str, ...] = ()  # modules that a checkpoint may hold besides this model
    multimodal_types: tuple[str, ...] = ()  # those whose config has this one as its "text_config"
    text_only: "Family | None" = None  # what it returns from GGUF as, without its image encoder
    classifier: "Family | None" = None  # the same model with a head that scores a whole text

    first_position: Callable[[Values], int] = lambda config: 0  # its row in Hugging Face's table
    layer_norm: bool = False  # norms subtract the mean; otherwise they are RMS
    scales_embedding: bool = False  # by the square root of the width
    causal: bool = True
    runs: bool = True  # False if it converts, but has an op that the runtime lacks

    @cached_property
    def roles(self) -> frozenset[Role]:
        """The modules that its models can have, on their own or as parts of fused ones."""
        return unfused(self.names)

    def __repr__(self) -> str:
        return self.model_type
