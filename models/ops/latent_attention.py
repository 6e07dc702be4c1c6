"""DeepSeek's attention, in which all heads make their keys and values from one short vector."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from ..family import FULL, Config
from ..moves import Reshape, Transpose
from ..roles import Role
from ..rope import Rope, yarn_magnitude
from . import Op, Pages, Weight


@dataclass(frozen=True)
class LatentAttention(Op):
    """The cache has that vector and a key that RoPE turns. The rest is folded into each head."""

    KIND = "latent_attention"
    GGUF_KEYS: ClassVar = {
        "q_lora_rank": "attention.q_lora_rank",
        "kv_lora_rank": "attention.kv_lora_rank",
        "v_head_dim": "attention.value_length_mla",
    }

    heads: int
    query_rank: int  # 0 if one matrix makes the queries
    rank: int
    plain_width: int  # of the part of a query or key that RoPE leaves alone
    turned_width: int
    value_width: int
    scale: float
    rope: Rope
    interleaved: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        rope, plain = config.ropes[FULL], config.count("qk_nope_head_dim")
        stretch = yarn_magnitude(rope.factor, config.optional_number("mscale_all_dim") or 0)
        return cls(
            config.count("num_attention_heads"),
            config.whole("q_lora_rank", 0),
            config.count("kv_lora_rank"),
            plain,
            rope.width,
            config.count("v_head_dim"),
            stretch * stretch / math.sqrt(plain + rope.width),
            rope,
            bool(config.get("rope_interleave")),
        )

    def tensors(self, width: int) -> dict[Role, Weight]:
        heads, rank, queries = (
            self.heads,
            self.rank,
            self.heads * (self.plain_width + self.turned_width),
        )

        def by_head(size: int, name: str, *moves: Transpose) -> Weight:
            stacking = Reshape((heads * size, rank), (heads, size, rank))
            return Weight(stacking.old, "matrix", name, heads=heads, gguf=(stacking, *moves))

        weights = {Role.QUERY: Weight((queries, width), "matrix", "in")}
        if self.query_rank:
            weights = {
                Role.QUERY_DOWN: Weight((self.query_rank, width), "matrix", "in"),
                Role.QUERY_DOWN_NORM: Weight((self.query_rank,), "norm"),
                Role.QUERY_UP: Weight((queries, self.query_rank), "matrix", "query_up"),
            }
        return weights | {
            Role.LATENT: Weight((rank + self.turned_width, width), "matrix", "in"),
            Role.LATENT_NORM: Weight((rank,), "norm"),
            Role.KEY_UP: by_head(self.plain_width, "key_up", Transpose()),
            Role.VALUE_UP: by_head(self.value_width, "value_up"),
            Role.ATTENTION_OUTPUT: Weight((width, heads * self.value_width), "matrix", "out"),
        }

    def state(self, width: int) -> Pages:
        return Pages(1, self.rank + self.turned_width, self.rank, None)
