"""A mixture of experts: a router chooses a few feed-forward networks for each token."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ...format.errors import FormatError
from ..family import Config
from ..roles import Role
from ..values import Values
from . import Op, Weight
from .feed_forward import FeedForward, activation_of, network_weights

MAX_EXPERTS, MAX_GROUPS = 1 << 16, 256  # far above any real model's
_GATING_KEY, _SIGMOID = "expert_gating_func", 2
SIGMOID_KEYS = {_GATING_KEY: _SIGMOID}
_SHARED_WIDTH = "shared_expert_intermediate_size"


@dataclass(frozen=True)
class Mixture(Op):
    KIND = "mixture"
    NORMS = FeedForward.NORMS
    SHARED: ClassVar = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)
    GGUF_KEYS: ClassVar = {
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        _SHARED_WIDTH: "expert_shared_feed_forward_length",
        "n_shared_experts": "expert_shared_count",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
        "routed_scaling_factor": "expert_weights_scale",
        "first_k_dense_replace": "leading_dense_block_count",
        "moe_latent_size": "moe_latent_size",
    }

    experts: int
    experts_used: int
    renormalize: bool  # the chosen experts' weights are made to add up to 1
    weight_scale: float  # and are then multiplied by this
    # Each expert's weight is a sigmoid of its score, and not a softmax over all.
    sigmoid: bool
    has_choice_bias: bool
    groups: int  # only experts in the groups whose two best add up highest are chosen
    groups_used: int
    expert_width: int
    latent_width: int  # of the experts' inputs and outputs, if that is not the model's
    shared_width: int  # of a network that every token goes through, or 0
    has_shared_gate: bool  # a sigmoid weighs it
    gated: bool
    activation: str
    score_scale: float = 1.0  # multiplies the router's scores

    @classmethod
    def of(cls, config: Config, **own: Any) -> Self:
        """`own` has the fields that the family works out in its own way."""
        roles = config.family.roles
        inner = config.count("moe_intermediate_size", config.count("intermediate_size"))
        shared = config.whole(_SHARED_WIDTH, inner * config.whole("n_shared_experts", 0))
        usual: dict[str, Any] = {
            "experts": config.count("num_local_experts", limit=MAX_EXPERTS),
            "experts_used": config.count("num_experts_per_tok"),
            "renormalize": bool(config.table.get("norm_topk_prob", True)),
            "weight_scale": config.number("routed_scaling_factor", 1),
            "sigmoid": Role.CHOICE_BIAS in roles,
            "has_choice_bias": Role.CHOICE_BIAS in roles,
            "groups": config.count("n_group", 1, limit=MAX_GROUPS),
            "groups_used": config.count("topk_group", 1),
            "expert_width": inner,
            "latent_width": config.whole("moe_latent_size", 0),
            "shared_width": shared if Role.SHARED_DOWN in roles else 0,
            "has_shared_gate": Role.SHARED_ROUTER in roles,
            "gated": Role.EXPERT_GATE in roles,
            "activation": activation_of(config),
        }
        return cls(**usual | own)

    def __post_init__(self) -> None:
        size, left = divmod(self.experts, self.groups)
        is_grouped = self.groups > 1
        if (
            self.experts_used > size * min(self.groups_used, self.groups)
            or left
            or (is_grouped and size < 2)
        ):
            within = f" in {self.groups_used} of {self.groups} groups" * is_grouped
            raise FormatError(
                f"it cannot use {self.experts_used} of {self.experts} experts{within}; "
                "mend the model's settings"
            )

    def tensors(self, width: int) -> dict[Role, Weight]:
        weights = {Role.ROUTER: Weight((self.experts, width), "matrix", "router", is_delicate=True)}
        roles = (Role.EXPERT_GATE if self.gated else None, Role.EXPERT_UP, Role.EXPERT_DOWN)
        narrow = self.latent_width or width
        weights |= network_weights(roles, narrow, self.expert_width, "expert_", self.experts)
        if self.has_choice_bias:
            weights[Role.CHOICE_BIAS] = Weight((self.experts,), "vector")
        if self.latent_width:
            weights[Role.EXPERT_LATENT_DOWN] = Weight((narrow, width), "matrix", "latent_in")
            weights[Role.EXPERT_LATENT_UP] = Weight((width, narrow), "matrix", "latent_out")
        if self.has_shared_gate:
            weights[Role.SHARED_ROUTER] = Weight((1, width), "matrix", "router", is_delicate=True)
        if self.shared_width:
            gate, up, down = self.SHARED
            roles = (gate if self.gated else None, up, down)
            weights |= network_weights(roles, width, self.shared_width, "shared_")
        return weights


def leading_dense_layers(config: Config, layer: int | None) -> FeedForward | Mixture:
    is_dense = layer is not None and layer < config.whole("first_k_dense_replace", 0)
    return FeedForward.of(config) if is_dense else Mixture.of(config)


def read_sigmoid(keys: Values, family: object) -> None:
    """Some converters leave the key out, for families that have no other kind of router."""
    if (keys.get(_GATING_KEY) or _SIGMOID) != _SIGMOID:
        raise keys.unsupported(_GATING_KEY, family)
