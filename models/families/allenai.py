"""OLMo 2 and 3, which normalise after each op and not before."""

from dataclasses import replace
from functools import partial

from ..family import FULL, SLIDING, Architecture, Family
from ..ops.attention import WINDOW_KEY
from ..roles import Role
from .meta import DEFAULTS, HEAD_NORMS, NAMES, POST_NORMS, classes, dense_layers, without

OLMO2 = Family(
    "olmo2",
    classes("Olmo2"),
    Architecture(
        "olmo2",
        head="required",
        free_head_width=False,
        claims=lambda keys: not keys.get(WINDOW_KEY),
    ),
    without(NAMES, Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM) | HEAD_NORMS | POST_NORMS,
    DEFAULTS | {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "attention_bias": False},
    partial(dense_layers, norms_span_heads=True),
)
OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    classes=classes("Olmo3"),
    gguf=replace(
        OLMO2.gguf,
        window_period=4,
        claims=lambda keys: True,
        # llama.cpp has one base for all layers, whatever the file says.
        mend=lambda keys: keys | {"rope.freq_base_swa": keys.get("rope.freq_base")},
    ),
    defaults={**OLMO2.defaults, "rope_theta": 5e5, "sliding_window": 4096, "layer_types": None},
    layer_type=lambda config, layer: SLIDING if (layer + 1) % 4 else FULL,
    local_rope="rope_theta",
    usual_rope={},
)
FAMILIES = (OLMO2, OLMO3)
