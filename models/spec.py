"""One model as a list of typed blocks, between its embedding and its head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from .family import MTP_LAYERS, RANK, Config, Family
from .moves import SkipRows
from .ops import Block, Layer, Op, Weight
from .roles import FUSED, OUTSIDE_LAYERS, Role, Slot
from .rope import Rope

SomeOp = TypeVar("SomeOp", bound=Op)
_PLACES = {role: place for place, role in enumerate(Role)}


class Classifier(NamedTuple):
    """scores = classifier(pooler_norm(activation(pooler(pooled rows)))), as far as it has these"""

    outputs: int
    pooling: str
    activation: str

    @classmethod
    def of(cls, config: Config) -> "Classifier":
        usual = "cls" if Role.POOLER in config.family.roles else "lasttoken"
        pooling = config.get("classifier_pooling", usual)
        return cls(len(config.labels), pooling, str(config.get("classifier_activation", "tanh")))


@dataclass(frozen=True)
class ModelSpec:
    """Two that are equal compute the same from the same weights."""

    config: Config = field(compare=False)
    vocabulary: int
    width: int
    context: int
    epsilon: float  # of the norms
    biases: frozenset[Role]  # in terms of unfused roles
    embedding_scale: float
    token_types: int
    layers: tuple[tuple[Block, ...], ...]
    tied_head: bool  # whether the embedding may stand in for a head that is absent
    logit_divisor: float
    logit_cap: float | None
    pooling: str | None
    classifier: Classifier | None
    # They are numbered on from `layers`. They are converted, but the runtime does not run them.
    mtp_layers: tuple[tuple[Block, ...], ...] = field(compare=False)

    @classmethod
    def of(cls, config: Config) -> "ModelSpec":
        family, width = config.family, config.count("hidden_size")
        residual_scale = config.number("residual_multiplier", 1)

        def block(op: Op) -> Block:
            before, after, total = (role if role in family.roles else None for role in op.NORMS)
            return Block(op, before, after, total, residual_scale)

        def blocks(layer: Layer) -> tuple[Block, ...]:
            return tuple(block(part) if isinstance(part, Op) else part for part in layer)

        layers, mtp = tuple(map(blocks, family.layers(config))), family.mtp_layer
        biases = config.biases
        if biases:  # a config may switch on those of an op that no layer has
            distinct = {block for layer in layers for block in layer}
            biases &= OUTSIDE_LAYERS.union(*(block.tensors(width) for block in distinct))
        scale = math.sqrt(width) if family.scales_embedding else 1
        classifier = Classifier.of(config) if Role.CLASSIFIER in family.roles else None
        ties = bool(
            config.get("tie_word_embeddings") or config.pooling
        )  # an embedder needs no head
        return cls(
            config,
            vocabulary=config.count("vocab_size"),
            width=width,
            context=config.count("max_position_embeddings") - family.first_position(config),
            epsilon=config.number("rms_norm_eps"),
            biases=biases,
            embedding_scale=config.number("embedding_multiplier", scale),
            token_types=config.count("type_vocab_size") if "type_vocab_size" in config else 0,
            layers=layers,
            tied_head=Role.HEAD in family.roles and ties,
            logit_divisor=config.number("logits_scaling", 1),
            logit_cap=config.optional_number("final_logit_softcapping"),
            pooling=RANK if classifier else config.pooling,
            classifier=classifier,
            mtp_layers=(blocks(mtp(config)),) if mtp and config.get(MTP_LAYERS) else (),
        )

    @property
    def family(self) -> Family:
        return self.config.family

    def ops(self, kind: type[SomeOp]) -> dict[int, SomeOp]:
        """Return the ops of one kind, by layer."""
        return {
            number: block.op
            for number, layer in enumerate(self.layers)
            for block in layer
            if isinstance(block.op, kind)
        }

    @cached_property
    def ropes(self) -> list[Rope]:
        ropes = (getattr(block.op, "rope", None) for layer in self.layers for block in layer)
        return list(filter(None, dict.fromkeys(ropes)))

    @cached_property
    def max_positions(self) -> int:
        """YaRN is usually added to a config that keeps the context length from before."""
        stretched = (rope for rope in self.ropes if rope.kind == "yarn")
        return max([self.context, *(int(r.original_context * r.factor) for r in stretched)])

    def stages(self) -> Iterator[tuple[int | None, dict[Role, Weight]]]:
        """Yield the weights before the layers, of each layer, and after them."""
        yield None, self._inputs
        yield from enumerate(self._weights)
        yield None, self._outputs

    def weights(self, layer: int | None) -> dict[Role, Weight]:
        return self._inputs | self._outputs if layer is None else self._weights[layer]

    def weight(self, slot: Slot) -> Weight:
        """Describe the weight in a slot, or the one that its bias belongs to."""
        weights = self.weights(slot.layer)
        if slot.role in weights:
            return weights[slot.role]
        parts = [weights[role] for role in FUSED[slot.role]]
        shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
        return parts[0]._replace(shape=shape, other_order=None, heads=0, gguf=())

    def op_of(self, slot: Slot) -> Op | None:
        """Return the op that has this weight. The norms around an op are not its own."""
        owners = {} if slot.layer is None else self._owners[slot.layer]
        return owners.get(slot.role) or owners.get(FUSED.get(slot.role, [slot.role])[0])

    def is_unused(self, slot: Slot) -> bool:
        layers = () if slot.layer is None else self.layers[slot.layer : slot.layer + 1]
        return any(slot.role in block.op.unused_roles() for layer in layers for block in layer)

    def has_bias(self, role: Role) -> bool:
        return self.biases.issuperset(FUSED.get(role, (role,)))

    @cached_property
    def _weights(self) -> list[dict[Role, Weight]]:
        def of(layer: tuple[Block, ...]) -> dict[Role, Weight]:
            items = [item for block in layer for item in block.tensors(self.width).items()]
            return dict(sorted(items, key=lambda item: _PLACES[item[0]]))

        distinct = {layer: of(layer) for layer in set(self.layers)}
        width, table = self.width, (self.vocabulary, self.width)
        mtp = {
            Role.MTP_EMBEDDING: Weight(table, "table", is_optional=True),
            Role.MTP_EMBEDDING_NORM: Weight((width,), "norm"),
            Role.MTP_HIDDEN_NORM: Weight((width,), "norm"),
            Role.MTP_PROJECTION: Weight((width, 2 * width), "matrix"),
            Role.MTP_FINAL_NORM: Weight((width,), "norm", is_optional=True),
            Role.MTP_HEAD: Weight(table, "matrix", is_optional=True),
        }
        mtp = {role: weight for role, weight in mtp.items() if role in self.family.roles}
        return [distinct[layer] for layer in self.layers] + [
            of(layer) | mtp | of(layer)  # an op may give one of those another shape
            for layer in self.mtp_layers
        ]

    @cached_property
    def _owners(self) -> list[dict[Role, Op]]:
        return [
            {role: block.op for block in layer for role in block.op.tensors(self.width)}
            for layer in self.layers + self.mtp_layers
        ]

    @cached_property
    def _inputs(self) -> dict[Role, Weight]:
        first = self.family.first_position(self.config)
        positions = Weight((first + self.context, self.width), "table", is_delicate=True)
        weights = {
            Role.EMBEDDING: Weight((self.vocabulary, self.width), "table"),
            Role.POSITIONS: positions._replace(gguf=(SkipRows(first),) if first else ()),
            Role.TOKEN_TYPES: Weight((self.token_types, self.width), "table", is_delicate=True),
            Role.EMBEDDING_NORM: Weight((self.width,), "norm"),
        }
        for op in dict.fromkeys(block.op for layer in self.layers for block in layer):
            weights |= op.model_tensors(self.width, self.vocabulary)
        return {role: weight for role, weight in weights.items() if role in self.family.roles}

    @cached_property
    def _outputs(self) -> dict[Role, Weight]:
        scores, square = self.classifier.outputs if self.classifier else 0, (self.width,) * 2
        weights = {
            Role.FINAL_NORM: Weight((self.width,), "norm"),
            Role.HEAD: Weight((self.vocabulary, self.width), "matrix", "head"),
            Role.POOLER: Weight(square, "matrix", is_delicate=scores > 0, is_optional=not scores),
            Role.POOLER_NORM: Weight((self.width,), "norm"),
            Role.CLASSIFIER: Weight((scores, self.width), "matrix", is_delicate=True),
        }
        return {role: weight for role, weight in weights.items() if role in self.family.roles}
