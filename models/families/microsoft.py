"""Phi-3, whose matrices are fused. Phi-4 is of the same family."""

from ..family import SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops.attention import WINDOW_KEY, window_caveat
from ..roles import QKV, Role
from ..values import Values
from .meta import DEFAULTS, NAMES, classes, dense_layers, in_layers, sizes, without


def _read_window(keys: Values, shapes: Shapes) -> Json:
    return {
        "sliding_window": keys.get(WINDOW_KEY) or None,
        "use_sliding_window": True,
        "layer_types": None,
    }


def _mend_rope(parameters: Values, width: int) -> Json:
    """LongRoPE had two other names at first."""
    kind = parameters.get("rope_type") or parameters.get("type")
    return (
        {"rope_type": "longrope"} if "short_factor" in parameters and kind in ("su", "yarn") else {}
    )


def _window_caveat(config: Config) -> list[str]:
    window = config.get("sliding_window")
    if not window or window >= config.count("max_position_embeddings"):
        return []
    return [window_caveat(window)]


PHI3 = Family(
    "phi3",
    classes("Phi3"),
    Architecture(
        "phi3",
        modules={Role.GATE_UP: "ffn_up"},
        fused=frozenset({Role.QKV, Role.GATE_UP}),
        rope_tensors=("longrope",),
        free_head_width=False,
        read=_read_window,
        write=lambda config: {WINDOW_KEY: config.get("sliding_window", 0)},
        caveats=_window_caveat,
    ),
    without(NAMES, *QKV, Role.GATE, Role.UP)
    | in_layers(QKV="self_attn.qkv_proj", GATE_UP="mlp.gate_up_proj"),
    {
        **DEFAULTS,
        **sizes(32_064, 3072, 8192, 32, 32, None, 4096),
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
    },
    dense_layers,
    mend_rope=_mend_rope,
    layer_type=lambda config, layer: SLIDING,
)
FAMILIES = (PHI3,)
