"""The encoders that llama.cpp can run: each one's tensors and settings, in both formats."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...format.dtypes import Array
from ..config import MAX_LAYERS
from ..family import Json, Shapes
from ..moves import Add, Interleave, Move, Reshape, Transpose
from ..values import Values

TEXT_WIDTH = "text_width"  # among an encoder's settings, though no config has it by this name
_TANH_GELU = "gelu_pytorch_tanh"
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class Softplus:
    """log(1 + exp(x)) of every value."""

    undone: bool = False

    def inverse(self) -> "Softplus":
        return Softplus(not self.undone)

    def apply(self, values: Array) -> Array:
        x = values.astype(np.float64)
        with np.errstate(all="ignore"):
            result = x + np.log(-np.expm1(-x)) if self.undone else np.logaddexp(0, x)
        return np.asarray(result, np.float32)


class Link(NamedTuple):
    """One of transformers' tensors, and what GGUF makes of it."""

    name: str
    stored: tuple[str, ...]  # several are equal parts of it, along `axis`
    shape: tuple[int, ...]
    is_matrix: bool = False  # llama.cpp takes the others only as f32
    moves: tuple[Move | Softplus, ...] = ()  # of each part
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Encoder:
    """GGUF's keys lack "clip.vision." or "clip.audio." here."""

    projector: str  # llama.cpp's name for it
    parts: tuple[str, ...]  # the modules that it has in a checkpoint
    links: Callable[[Values], Iterable[Link]]
    # Each key of its section of config.json that matters, with transformers' default. llama.cpp
    # assumes that default for any that neither `keys` nor `read` covers.
    defaults: Json
    keys: Mapping[str, str]  # the config's key: GGUF's
    outer: Json = field(default_factory=dict)  # as `defaults`, for the config's top level
    write: Callable[[Values], Json] = lambda settings: {}  # the keys that `keys` does not cover
    read: Callable[[Values, Shapes], Json] = lambda keys, shapes: {}  # and the settings
    settle: Callable[[Values], Json] = lambda settings: {}  # puts settings in the form of `read`'s
    section: str = "vision"
    activation: str | None = "hidden_act"  # the setting that GGUF's use_gelu and use_silu state
    # Early files had ffn_up and ffn_down the other way round. llama.cpp assumes that of any whose
    # ffn_down has rows as long as the encoder is wide.
    may_swap: bool = False
    unused: tuple[str, ...] = ()  # how the names start of tensors that the model never reads
    embeddings: Mapping[str, str] = field(default_factory=dict)  # GGUF's copies, and their tokens
    caveats: tuple[str, ...] = ()  # where llama.cpp will do otherwise, though the file is right


def _layers(settings: Values, key: str = "num_hidden_layers") -> range:
    return range(settings.count(key, limit=MAX_LAYERS))


def _within(name: str, stored: str, links: Iterable[Link]) -> Iterator[Link]:
    for link in links:
        yield link._replace(name=name + link.name, stored=tuple(stored + s for s in link.stored))


def _norm(name: str, stored: str, width: int, *, bias: bool = False) -> Iterator[Link]:
    for suffix in ("weight", "bias")[: 1 + bias]:
        yield Link(f"{name}.{suffix}", (f"{stored}.{suffix}",), (width,))


def _linear(
    name: str, stored: str, outputs: int, inputs: int, *, bias: bool = False
) -> Iterator[Link]:
    """`stored` may name several parts, with spaces between them."""
    for suffix, shape in [("weight", (outputs, inputs)), ("bias", (outputs,))][: 1 + bias]:
        parts = tuple(f"{part}.{suffix}" for part in stored.split())
        yield Link(f"{name}.{suffix}", parts, shape, suffix == "weight")


def _clamped(name: str, stored: str, outputs: int, inputs: int, settings: Values) -> Iterator[Link]:
    yield from _linear(f"{name}.linear", stored, outputs, inputs)
    for limit in _CLAMPS if settings.get("use_clipped_linears") else ():
        yield Link(f"{name}.{limit}", (f"{stored}.{limit}",), ())


def _widths(settings: Values) -> tuple[int, int, int]:
    sizes = ("hidden_size", "intermediate_size", "patch_size")
    width, inner, patch = map(settings.count, sizes)
    return width, inner, patch


def _side(settings: Values) -> int:
    """Return the number of patches along an image's side."""
    return settings.count("image_size") // settings.count("patch_size")


_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "patch_size": "patch_size",
}
_KEYS = _SIZES | {"num_hidden_layers": "block_count", "num_attention_heads": "attention.head_count"}
_EPSILON, _SCALE_FACTOR = "attention.layer_norm_epsilon", "projector.scale_factor"


def _siglip(prefix: str, settings: Values) -> Iterator[Link]:
    width, inner, patch = _widths(settings)

    def layer() -> Iterator[Link]:
        yield from _norm("layer_norm1", "ln1", width, bias=True)
        for part in ("q", "k", "v", "out"):
            yield from _linear(f"self_attn.{part}_proj", f"attn_{part}", width, width, bias=True)
        yield from _norm("layer_norm2", "ln2", width, bias=True)
        yield from _linear("mlp.fc1", "ffn_up", inner, width, bias=True)
        yield from _linear("mlp.fc2", "ffn_down", width, inner, bias=True)

    embeddings = [
        Link("patch_embedding.weight", ("patch_embd.weight",), (width, 3, patch, patch)),
        Link("patch_embedding.bias", ("patch_embd.bias",), (width,)),
        Link("position_embedding.weight", ("position_embd.weight",), (_side(settings) ** 2, width)),
    ]
    yield from _within(f"{prefix}embeddings.", "v.", embeddings)
    for n in _layers(settings):
        yield from _within(f"{prefix}encoder.layers.{n}.", f"v.blk.{n}.", layer())
    yield from _norm(f"{prefix}post_layernorm", "v.post_ln", width, bias=True)


def _idefics3(settings: Values) -> Iterator[Link]:
    yield from _siglip("vision_model.", settings)
    shuffled = settings.count("hidden_size") * settings.count("scale_factor") ** 2
    name = "connector.modality_projection.proj"
    yield from _linear(name, "mm.model.fc", settings.count(TEXT_WIDTH), shuffled)


_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": _TANH_GELU,
    "layer_norm_eps": 1e-6,
}
_SIGLIP_KEYS = _KEYS | {"image_size": "image_size", "layer_norm_eps": _EPSILON}
IDEFICS3 = Encoder(
    "idefics3",
    ("vision_model", "connector"),
    _idefics3,
    _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    _SIGLIP_KEYS | {"scale_factor": _SCALE_FACTOR},
    outer={"scale_factor": 2},
    may_swap=True,
)


def _gemma3(settings: Values) -> Iterator[Link]:
    yield from _siglip("vision_tower.vision_model.", settings)
    width, text = settings.count("hidden_size"), settings.count(TEXT_WIDTH)
    projector = [
        Link("mm_soft_emb_norm.weight", ("soft_emb_norm.weight",), (width,), moves=(Add(1.0),)),
        # llama.cpp transposes this as it runs, which it cannot do to blocks.
        Link("mm_input_projection_weight", ("input_projection.weight",), (width, text)),
    ]
    yield from _within("multi_modal_projector.", "mm.", projector)


def _write_gemma3(settings: Values) -> Json:
    return {_SCALE_FACTOR: _side(settings) // math.isqrt(settings.count("mm_tokens_per_image"))}


def _read_gemma3(keys: Values, shapes: Shapes) -> Json:
    pooled = _side(keys) // keys.count(_SCALE_FACTOR, 4)
    return {"mm_tokens_per_image": pooled**2, "vision_use_head": False}


GEMMA3 = Encoder(
    "gemma3",
    ("vision_tower", "multi_modal_projector"),
    _gemma3,
    _SIGLIP,
    _SIGLIP_KEYS,
    outer={"mm_tokens_per_image": 256},
    write=_write_gemma3,
    read=_read_gemma3,
    may_swap=True,
    unused=("vision_tower.head.",),
)


def _gemma4(settings: Values) -> Iterator[Link]:
    width, inner, patch = _widths(settings)

    def layer() -> Iterator[Link]:
        yield from _norm("input_layernorm", "ln1", width)
        for part, stored in zip("qkvo", ("q", "k", "v", "out"), strict=True):
            yield from _clamped(f"self_attn.{part}_proj", f"attn_{stored}", width, width, settings)
        for part in "qk":
            head = settings.count("head_dim")
            yield from _norm(f"self_attn.{part}_norm", f"attn_{part}_norm", head)
        yield from _norm("post_attention_layernorm", "attn_post_norm", width)
        yield from _norm("pre_feedforward_layernorm", "ln2", width)
        for part in ("gate", "up"):
            yield from _clamped(f"mlp.{part}_proj", f"ffn_{part}", inner, width, settings)
        yield from _clamped("mlp.down_proj", "ffn_down", width, inner, settings)
        yield from _norm("post_feedforward_layernorm", "ffn_post_norm", width)

    # A patch's values go from (row, column, channel) to (channel, row, column).
    flat, area = (width, 3 * patch**2), patch**2
    channels_first = (
        Reshape(flat, (width, area, 3)),
        Transpose(),
        Reshape((width, 3, area), (width, 3, patch, patch)),
    )
    positions = 2, settings.count("position_embedding_size"), width  # for x, then for y
    embedder = [
        Link("input_proj.weight", ("patch_embd.weight",), flat, moves=channels_first),
        Link("position_embedding_table", ("position_embd.weight",), positions),
    ]
    yield from _within("vision_tower.patch_embedder.", "v.", embedder)
    for n in _layers(settings):
        yield from _within(f"vision_tower.encoder.layers.{n}.", f"v.blk.{n}.", layer())
    for name in ("std_bias", "std_scale") if settings.get("standardize") else ():
        yield Link(f"vision_tower.{name}", (f"v.{name}",), (width,))
    text = settings.count(TEXT_WIDTH)
    yield from _linear("embed_vision.embedding_projection", "mm.input_projection", text, width)


def _read_gemma4(keys: Values, shapes: Shapes) -> Json:
    heads = keys.count("attention.head_count")
    return {
        "num_key_value_heads": heads,
        "head_dim": keys.count("embedding_length") // heads,
        "pooling_kernel_size": keys.count(_SCALE_FACTOR, 3),
        "position_embedding_size": shapes["v.position_embd.weight"][1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in shapes,
        "standardize": "v.std_bias" in shapes,
    }


GEMMA4 = Encoder(
    "gemma4v",
    ("vision_tower", "embed_vision"),
    _gemma4,
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "hidden_activation": _TANH_GELU,
        "rms_norm_eps": 1e-6,
        "rope_theta": 100.0,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10_240,
        "use_clipped_linears": False,
        "standardize": False,
    },
    _KEYS | {"rms_norm_eps": _EPSILON},
    # llama.cpp wants an image size, and does not use it.
    write=lambda s: {"image_size": 224, _SCALE_FACTOR: s.count("pooling_kernel_size")},
    read=_read_gemma4,
    caveats=("builds before llama.cpp 1.0 may scale Gemma 4's images wrongly, as 9222 does",),
    activation=None,
)

_MEL_BINS = 128


def _gemma4_audio(settings: Values) -> Iterator[Link]:
    width, taps = settings.count("hidden_size"), settings.count("conv_kernel_size")

    def feed_forward(name: str, suffix: str) -> Iterator[Link]:
        yield from _norm(f"{name}.pre_layer_norm", f"ffn_norm{suffix}", width)
        yield from _clamped(f"{name}.ffw_layer_1", f"ffn_up{suffix}", 4 * width, width, settings)
        yield from _clamped(f"{name}.ffw_layer_2", f"ffn_down{suffix}", width, 4 * width, settings)
        yield from _norm(f"{name}.post_layer_norm", f"ffn_post_norm{suffix}", width)

    def layer() -> Iterator[Link]:
        yield from feed_forward("feed_forward1", "")
        yield from _norm("norm_pre_attn", "attn_pre_norm", width)
        for part, stored in (("q_proj", "q"), ("k_proj", "k"), ("v_proj", "v"), ("post", "out")):
            yield from _clamped(f"self_attn.{part}", f"attn_{stored}", width, width, settings)
        yield from _linear("self_attn.relative_k_proj", "attn_k_rel", width, width)
        head = (width // settings.count("num_attention_heads"),)
        yield Link("self_attn.per_dim_scale", ("per_dim_scale.weight",), head, moves=(Softplus(),))
        yield from _norm("norm_post_attn", "attn_post_norm", width)
        yield from _norm("lconv1d.pre_layer_norm", "conv_norm", width)
        yield from _clamped("lconv1d.linear_start", "conv_pw1", 2 * width, width, settings)
        flat = Reshape((width, 1, taps), (width, taps))
        yield Link("lconv1d.depthwise_conv1d.weight", ("conv_dw.weight",), flat.old, moves=(flat,))
        yield from _norm("lconv1d.conv_norm", "norm_conv", width)
        yield from _clamped("lconv1d.linear_end", "conv_pw2", width, width, settings)
        yield from feed_forward("feed_forward2", "_1")
        yield from _norm("norm_out", "ln2", width)

    prefix = "audio_tower.subsample_conv_projection"
    channels = [1, *map(int, settings.numbers("subsampling_conv_channels", 2))]
    for n in range(2):
        kernel = channels[n + 1], channels[n], 3, 3
        yield Link(f"{prefix}.layer{n}.conv.weight", (f"a.conv1d.{n}.weight",), kernel)
        yield from _norm(f"{prefix}.layer{n}.norm", f"a.conv1d.{n}.norm", channels[n + 1])
    subsampled = _MEL_BINS // 4 * channels[2]
    yield from _linear(f"{prefix}.input_proj_linear", "a.input_projection", width, subsampled)
    for n in _layers(settings):
        yield from _within(f"audio_tower.layers.{n}.", f"a.blk.{n}.", layer())
    out, text = settings.count("output_proj_dims"), settings.count(TEXT_WIDTH)
    yield from _linear("audio_tower.output_proj", "a.pre_encode.out", out, width, bias=True)
    yield from _linear("embed_audio.embedding_projection", "mm.a.input_projection", text, out)


def _read_gemma4_audio(keys: Values, shapes: Shapes) -> Json:
    return {
        "subsampling_conv_channels": [shapes[f"a.conv1d.{n}.weight"][0] for n in range(2)],
        "conv_kernel_size": shapes["a.blk.0.conv_dw.weight"][-1],
        "output_proj_dims": shapes["a.pre_encode.out.weight"][0],
        "use_clipped_linears": "a.blk.0.attn_q.input_max" in shapes,
    }


GEMMA4_AUDIO = Encoder(
    "gemma4a",
    ("audio_tower", "embed_audio"),
    _gemma4_audio,
    {
        "hidden_size": 1024,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "hidden_act": "silu",
        "subsampling_conv_channels": [128, 32],
        "conv_kernel_size": 5,
        "residual_weight": 0.5,
        "attention_chunk_size": 12,
        "attention_context_left": 13,
        "attention_context_right": 0,
        "attention_logit_cap": 50.0,
        "use_clipped_linears": True,
        "rms_norm_eps": 1e-6,
        "output_proj_dims": 1536,
    },
    {key: _KEYS[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")},
    write=lambda settings: {
        "feed_forward_length": 4 * settings.count("hidden_size"),
        "num_mel_bins": _MEL_BINS,
        _EPSILON: 1e-6,
    },
    read=_read_gemma4_audio,
    section="audio",
    activation=None,
)


def _qwen_patches(settings: Values) -> Link:
    """The kernel spans two frames, and GGUF has one for each."""
    width, _, patch = _widths(settings)
    frame = Reshape((width, 3, 1, patch, patch), (width, 3, patch, patch))
    stored, shape = ("v.patch_embd.weight", "v.patch_embd.weight.1"), (width, 3, 2, patch, patch)
    return Link("visual.patch_embed.proj.weight", stored, shape, moves=(frame,), axis=2)


def _qwen2_5(settings: Values) -> Iterator[Link]:
    width, inner, _ = _widths(settings)

    def layer() -> Iterator[Link]:
        yield from _norm("norm1", "ln1", width)
        yield from _linear("attn.qkv", "attn_q attn_k attn_v", 3 * width, width, bias=True)
        yield from _linear("attn.proj", "attn_out", width, width, bias=True)
        yield from _norm("norm2", "ln2", width)
        for part in ("gate", "up"):
            yield from _linear(f"mlp.{part}_proj", f"ffn_{part}", inner, width, bias=True)
        yield from _linear("mlp.down_proj", "ffn_down", width, inner, bias=True)

    yield _qwen_patches(settings)
    for n in _layers(settings, "depth"):
        yield from _within(f"visual.blocks.{n}.", f"v.blk.{n}.", layer())
    merged, text = 4 * width, settings.count(TEXT_WIDTH)
    yield from _norm("visual.merger.ln_q", "v.post_ln", width)
    yield from _linear("visual.merger.mlp.0", "mm.0", merged, merged, bias=True)
    yield from _linear("visual.merger.mlp.2", "mm.2", text, merged, bias=True)


def _full_layers(settings: Values) -> list[int]:
    listed = settings.numbers_from_0("fullatt_block_indexes")
    return [n for n in _layers(settings, "depth") if n in listed]


def _write_qwen2_5(settings: Values) -> Json:
    first = next(iter(_full_layers(settings)), settings.count("depth"))
    return {"image_size": 560, _EPSILON: 1e-6, "n_wa_pattern": first + 1}


def _read_qwen2_5(keys: Values, shapes: Shapes) -> Json:
    period = keys.count("n_wa_pattern")
    full = [n for n in _layers(keys, "block_count") if (n + 1) % period == 0]
    return {"fullatt_block_indexes": full, "out_hidden_size": keys.count("projection_dim")}


_QWEN = {
    "num_heads": 16,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "rope_theta": 10_000.0,
}
QWEN2_5 = Encoder(
    "qwen2.5vl_merger",
    ("visual",),
    _qwen2_5,
    {
        **_QWEN,
        "depth": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "patch_size": 14,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    _SIZES | {"depth": "block_count", "num_heads": "attention.head_count"},
    write=_write_qwen2_5,
    read=_read_qwen2_5,
    settle=lambda settings: {"fullatt_block_indexes": _full_layers(settings)},
    may_swap=True,
)

_DEEPSTACK = "deepstack_visual_indexes"  # the layers whose outputs also go to the text's first ones


def _qwen3(settings: Values) -> Iterator[Link]:
    width, inner, _ = _widths(settings)
    merged, text = 4 * width, settings.count(TEXT_WIDTH)

    def layer() -> Iterator[Link]:
        yield from _norm("norm1", "ln1", width, bias=True)
        yield from _linear("attn.qkv", "attn_qkv", 3 * width, width, bias=True)
        yield from _linear("attn.proj", "attn_out", width, width, bias=True)
        yield from _norm("norm2", "ln2", width, bias=True)
        yield from _linear("mlp.linear_fc1", "ffn_up", inner, width, bias=True)
        yield from _linear("mlp.linear_fc2", "ffn_down", width, inner, bias=True)

    def merger(norm: str, first: str, second: str, normed: int) -> Iterator[Link]:
        yield from _norm("norm", norm, normed, bias=True)
        yield from _linear("linear_fc1", first, merged, merged, bias=True)
        yield from _linear("linear_fc2", second, text, merged, bias=True)

    yield _qwen_patches(settings)
    yield Link("visual.patch_embed.proj.bias", ("v.patch_embd.bias",), (width,))
    positions = settings.count("num_position_embeddings"), width
    yield Link("visual.pos_embed.weight", ("v.position_embd.weight",), positions)
    for n in _layers(settings, "depth"):
        yield from _within(f"visual.blocks.{n}.", f"v.blk.{n}.", layer())
    for place, n in enumerate(settings.numbers_from_0(_DEEPSTACK)):
        links = merger("norm", "fc1", "fc2", merged)
        yield from _within(f"visual.deepstack_merger_list.{place}.", f"v.deepstack.{n}.", links)
    yield from _within("visual.merger.", "", merger("v.post_ln", "mm.0", "mm.2", width))


def _write_qwen3(settings: Values) -> Json:
    side, deep = math.isqrt(settings.count("num_position_embeddings")), settings.get(_DEEPSTACK, [])
    return {
        "image_size": side * settings.count("patch_size"),
        "spatial_merge_size": 2,
        _EPSILON: 1e-6,
        "is_deepstack_layers": [n in deep for n in _layers(settings, "depth")],
    }


def _read_qwen3(keys: Values, shapes: Shapes) -> Json:
    layers = _layers(keys, "block_count")
    return {
        "num_position_embeddings": shapes["v.position_embd.weight"][0],
        "out_hidden_size": keys.count("projection_dim"),
        _DEEPSTACK: [n for n in layers if f"v.deepstack.{n}.fc1.weight" in shapes],
    }


QWEN3 = Encoder(
    "qwen3vl_merger",
    ("visual",),
    _qwen3,
    {
        **_QWEN,
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "patch_size": 16,
        "hidden_act": _TANH_GELU,
        "num_position_embeddings": 2304,
        _DEEPSTACK: [8, 16, 24],
    },
    QWEN2_5.keys,
    write=_write_qwen3,
    read=_read_qwen3,
)
QWEN3_5 = replace(QWEN3, settle=lambda settings: {_DEEPSTACK: []})  # whatever its config lists


def _pixtral(settings: Values) -> Iterator[Link]:
    width, inner, patch = _widths(settings)
    half = width // settings.count("num_attention_heads") // 2
    pairs = Interleave((half, half), half)  # llama.cpp's RoPE turns neighbours, not halves

    def layer() -> Iterator[Link]:
        yield from _norm("attention_norm", "ln1", width)
        for part, stored in zip("qkvo", ("q", "k", "v", "out"), strict=True):
            (link,) = _linear(f"attention.{part}_proj", f"attn_{stored}", width, width)
            yield link._replace(moves=(pairs,)) if part in "qk" else link
        yield from _norm("ffn_norm", "ln2", width)
        for part in ("gate", "up"):
            yield from _linear(f"feed_forward.{part}_proj", f"ffn_{part}", inner, width)
        yield from _linear("feed_forward.down_proj", "ffn_down", width, inner)

    def projector() -> Iterator[Link]:
        text, bias = settings.count(TEXT_WIDTH), bool(settings.get("multimodal_projector_bias"))
        yield from _norm("norm", "input_norm", width)
        merger = width, width * settings.count("spatial_merge_size") ** 2
        yield Link("patch_merger.merging_layer.weight", ("patch_merger.weight",), merger)
        yield from _linear("linear_1", "1", text, width, bias=bias)
        yield from _linear("linear_2", "2", text, text, bias=bias)

    yield Link("vision_tower.patch_conv.weight", ("v.patch_embd.weight",), (width, 3, patch, patch))
    yield from _norm("vision_tower.ln_pre", "v.pre_ln", width)
    for n in _layers(settings):
        yield from _within(f"vision_tower.transformer.layers.{n}.", f"v.blk.{n}.", layer())
    yield from _within("multi_modal_projector.", "mm.", projector())


_PIXTRAL: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
    "rope_theta": 10_000.0,
}
PIXTRAL = Encoder(
    "pixtral",
    ("vision_tower", "multi_modal_projector"),
    _pixtral,
    _PIXTRAL,
    _KEYS | {"image_size": "image_size", "spatial_merge_size": "spatial_merge_size"},
    outer={
        "spatial_merge_size": 2,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
    },
    write=lambda settings: {_EPSILON: 1e-5},
    read=lambda keys, shapes: {"multimodal_projector_bias": "mm.1.bias" in shapes},
    embeddings={"v.token_embd.img_break": "[IMG_BREAK]"},
)
