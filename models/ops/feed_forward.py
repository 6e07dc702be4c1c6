"""A feed-forward network, gated or plain."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ..family import Config
from ..roles import Role
from . import Op, Weight

# transformers' names, and ours. Our "gelu" is the one by erf.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "relu2": "relu2",
}


def activation_of(config: Config) -> str:
    stated = config.get("hidden_act", None if "hidden_act" in config.table else "silu")
    if str(stated) not in ACTIVATIONS:
        raise config.unsupported("hidden_act", config.family)
    return ACTIVATIONS[stated]


@dataclass(frozen=True)
class FeedForward(Op):
    KIND = "feed_forward"
    NORMS = (Role.FEED_FORWARD_NORM, Role.POST_FEED_FORWARD_NORM, Role.FEED_FORWARD_SUM_NORM)
    GGUF_KEYS: ClassVar = {"intermediate_size": "feed_forward_length"}

    inner_width: int
    activation: str
    gated: bool

    @classmethod
    def of(cls, config: Config, inner_width: int | None = None) -> Self:
        is_gated = Role.GATE in config.family.roles
        return cls(
            inner_width or config.count("intermediate_size"), activation_of(config), is_gated
        )

    def tensors(self, width: int) -> dict[Role, Weight]:
        roles = (Role.GATE if self.gated else None, Role.UP, Role.DOWN)
        return network_weights(roles, width, self.inner_width)


def network_weights(
    roles: tuple[Role | None, Role, Role], width: int, inner: int, kind: str = "", experts: int = 0
) -> dict[Role, Weight]:
    """`roles` are the gate, if any, up and down. `kind` goes before the names of the inputs."""
    *first, down = roles
    weights = {
        role: Weight((inner, width), "matrix", f"{kind}in", experts) for role in first if role
    }
    return weights | {down: Weight((width, inner), "matrix", f"{kind}out", experts)}
