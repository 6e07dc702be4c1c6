"""Qwen 4: Qwen 3.5's mixture with several residual streams, sparse attention and n-grams.

Its further ops are described for converting only. convert/steps/ngram_tables.py puts a checkpoint's
table of n-grams, and the constants of its hash, where this module expects them.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from ..family import FULL, MTP_LAYERS, RECURRENT, Config, Json, Shapes
from ..ops import Layer, Op, Weight
from ..ops.attention import Attention
from ..ops.gated_delta import GatedDelta
from ..ops.mixture import Mixture
from ..ops.short_convolution import MAX_TAPS, kernel
from ..roles import Role
from ..rope import PARTIAL
from ..values import IncompleteModelError, Values
from .meta import in_layers, without
from .qwen import QWEN3_5_MOE

NGRAM_TABLE, NGRAM_LAYERS, NGRAM_ROWS = "ngram_embedding.weight", "ple_layer_ids", "ngram_rows"
NGRAM_RESET, NGRAM_IMAGE = "ngram_eos_token_id", "ngram_image_token_id"
NGRAM_SIZES = "ngram_heads_vocab_sizes"
# A checkpoint has these as tensors. Here they are entries of the config, each with GGUF's key.
NGRAM_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    NGRAM_SIZES: "ple.head_vocab_sizes",
}
_NGRAM_KEYS = NGRAM_CONSTANTS | {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    NGRAM_RESET: "ple.eos_token_id",
    NGRAM_IMAGE: "ple.image_token_id",
}
_ROW_WIDTH_KEY, _RATIOS_KEY = "embedding_length_per_layer_input", "attention.compress_ratios"
_RATIO, _GATE = "indexer_compress_ratio", "output_gate_type"
_STREAM_MODULES = {
    "NORM": "hc_norm",
    "DOWN": "input_mix_weight_down",
    "UP": "input_mix_weight_up",
    "INJECT": "block_inject_weight",
}


@dataclass(frozen=True)
class _Streams(Op):
    """Mixes the streams into the next op's input, and weighs that op's output for each of them."""

    GGUF_KEYS: ClassVar = {
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
    }

    place: str  # how its roles begin
    count: int
    rank: int

    def tensors(self, width: int) -> dict[Role, Weight]:
        wide = self.count * width
        weights = {
            "NORM": Weight((wide,), "norm"),
            "DOWN": Weight((self.rank, wide), "matrix", f"{self.place} in"),
            "UP": Weight((wide, self.rank), "matrix", f"{self.place} out"),
            "INJECT": Weight((self.count, wide), "matrix", f"{self.place} in"),
        }
        own = {role: weights[part] for part, role in _stream_roles(self.place).items()}
        return own | ({Role.MTP_HIDDEN_NORM: weights["NORM"]} if self.place == "MTP" else {})

    def model_tensors(self, width: int, vocabulary: int) -> dict[Role, Weight]:
        return replace(self, place="FINAL").tensors(width)


def _stream_roles(place: str) -> dict[str, Role]:
    """The last mixing of a model, or of its MTP layer, has no output to weigh."""
    names = {part: f"{place}_STREAMS_{part}" for part in _STREAM_MODULES}
    return {part: Role[name] for part, name in names.items() if name in Role.__members__}


@dataclass(frozen=True)
class _Indexer(Op):
    """Scores the keys in groups, so that attention need only see the best."""

    GGUF_KEYS: ClassVar = {
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
    }

    heads: int
    head_width: int
    budget: int  # tokens that attention sees
    group: int

    def tensors(self, width: int) -> dict[Role, Weight]:
        return {
            Role.INDEXER_QUERY: Weight((self.heads * self.head_width, width), "matrix", "in"),
            Role.INDEXER_KEY: Weight((self.head_width, width), "matrix", "in"),
            Role.INDEXER_QUERY_NORM: Weight((self.head_width,), "norm"),
            Role.INDEXER_KEY_NORM: Weight((self.head_width,), "norm"),
        }


@dataclass(frozen=True)
class _Ngrams(Op):
    """Adds rows of a table to the streams. Each head picks its row by a hash of the last tokens."""

    GGUF_KEYS: ClassVar = {}

    streams: int
    inner_width: int  # of all the heads' rows together
    taps: int
    rows: int
    reset_token: int  # no n-gram reaches back past it
    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]  # each head's first row
    sizes: tuple[int, ...]  # and how many it has

    def tensors(self, width: int) -> dict[Role, Weight]:
        wide = self.streams * width
        norms = Role.NGRAM_KEY_NORM, Role.NGRAM_QUERY_NORM, Role.NGRAM_CONVOLUTION_NORM
        return dict.fromkeys(norms, Weight((wide,), "norm")) | {
            Role.NGRAM_KEY: Weight((wide, self.inner_width), "matrix", "in"),
            Role.NGRAM_VALUE: Weight((width, self.inner_width), "matrix", "in"),
            Role.NGRAM_CONVOLUTION: kernel(wide, self.taps),
        }

    def model_tensors(self, width: int, vocabulary: int) -> dict[Role, Weight]:
        shape = self.rows, self.inner_width // len(self.sizes)
        return {Role.LAYER_INPUT_TABLE: Weight(shape, "table")}


def _ngrams(config: Config) -> _Ngrams:
    size, rows = config.count("ngram_size"), config.count(NGRAM_ROWS)
    heads = (size - 1) * config.count("heads_per_ngram")
    for key, length in zip(NGRAM_CONSTANTS, (size, heads, heads), strict=True):
        config.items(key, length)
    multipliers, offsets, sizes = (tuple(config.numbers_from_0(key)) for key in NGRAM_CONSTANTS)
    if not heads or max(map(sum, zip(offsets, sizes, strict=True))) > rows:
        raise config.wrong(NGRAM_SIZES, f"heads within the table's {rows} rows")
    if NGRAM_RESET not in config:
        raise config.wrong("eos_token_id", "the token that ends an n-gram")
    inner = config.count("ple_embed_dim", config.count("hidden_size"))
    taps, reset = config.count("ple_conv_kernel_size", limit=MAX_TAPS), config.whole(NGRAM_RESET, 0)
    return _Ngrams(config.count("hc_count"), inner, taps, rows, reset, multipliers, offsets, sizes)


@dataclass(frozen=True)
class _GatedDelta(GatedDelta):
    gate: str  # the activation of the output's gate


def _layer(config: Config, layer: int | None = None) -> Layer:
    """The MTP layer has no number."""
    streams = _Streams("ATTENTION", config.count("hc_count"), config.count("hc_lowrank"))
    ops: list[Op] = [streams]
    if layer is None:
        ops.append(replace(streams, place="MTP"))
    elif layer + 1 in config.numbers_from_0(NGRAM_LAYERS):
        ops.insert(0, _ngrams(config))
    if layer is not None and config.layer_types[layer] == RECURRENT:
        gate = str(config.get(_GATE, config.get("hidden_act")))
        ops.append(_GatedDelta(**asdict(GatedDelta.of(config)), gate=gate))
    else:
        ops.append(_Indexer(*map(config.count, (*_Indexer.GGUF_KEYS, _RATIO))))
        ops.append(Attention.of(config, layer, gate="in_query"))
    return *ops, replace(streams, place="FEED_FORWARD"), Mixture.of(config)


def _layers(config: Config) -> Iterator[Layer]:
    kinds, chosen = config.layer_types, config.numbers_from_0(NGRAM_LAYERS)
    if chosen and (chosen[1:] or kinds[chosen[0] - 1 : chosen[0]] != [RECURRENT]):
        raise config.unsupported(NGRAM_LAYERS, config.family)  # GGUF has keys for one table
    return (_layer(config, layer) for layer in range(len(kinds)))


def _settle(config: Values) -> Json:
    kinds = config.get("layer_types")
    if not isinstance(kinds, list):
        return {}
    return {"layer_types": [FULL if kind == "indexed_attention" else kind for kind in kinds]}


def _ratios(kinds: list[str], ratio: int, mtp_layers: int) -> list[int]:
    return [ratio * (kind == FULL) for kind in kinds] + [ratio] * mtp_layers


def _read(keys: Values, shapes: Shapes) -> Json:
    entries = dict(QWEN3_5_MOE.gguf.read(keys, shapes))
    mtp_layers, ratios = keys.whole("nextn_predict_layers", 0), keys.numbers_from_0(_RATIOS_KEY)
    layers = range(keys.count("block_count") - mtp_layers)
    kinds = entries["layer_types"] or [
        QWEN4.layer_type(Values(entries, keys.what), n) for n in layers
    ]
    entries[_RATIO] = max(ratios, default=0)
    # llama.cpp 1.0's converter writes zeros, since transformers renames those layers.
    if not entries[_RATIO] or ratios != _ratios(kinds, entries[_RATIO], mtp_layers):
        raise keys.wrong(_RATIOS_KEY, "the indexer's group size for each layer of attention")
    entries[NGRAM_LAYERS] = [layer + 1 for layer in keys.numbers_from_0("ple.layers")]
    if entries[NGRAM_LAYERS]:
        entries |= {key: keys.get(name) for key, name in _NGRAM_KEYS.items()}
        heads = len(keys.numbers_from_0(_NGRAM_KEYS[NGRAM_SIZES]))
        entries["ple_embed_dim"] = heads * keys.count(_ROW_WIDTH_KEY)
        table = f"{Role.LAYER_INPUT_TABLE.value}.weight"
        if not shapes.get(table):
            raise IncompleteModelError(f"it lacks '{table}'; convert a file that has the n-grams")
        entries[NGRAM_ROWS] = shapes[table][0]
    return entries


def _write(config: Config) -> Json:
    ratios = _ratios(config.layer_types, config.count(_RATIO), config.get(MTP_LAYERS, 0))
    keys = {**QWEN3_5_MOE.gguf.write(config), _RATIOS_KEY: ratios}
    if chosen := config.numbers_from_0(NGRAM_LAYERS):
        op = _ngrams(config)
        if op.inner_width != config.count("hidden_size"):  # llama.cpp has no key for another
            raise config.unsupported("ple_embed_dim", "GGUF")
        keys |= {name: config.get(key) for key, name in _NGRAM_KEYS.items()}
        keys |= {"ple.layers": [chosen[0] - 1], _ROW_WIDTH_KEY: op.inner_width // len(op.sizes)}
    return keys


def _stream_names(place: str, module: str) -> dict[Role, str]:
    roles = _stream_roles(place).items()
    return {role: f"{module}.{_STREAM_MODULES[part]}.weight" for part, role in roles}


def _classes(stem: str) -> tuple[str, ...]:
    return tuple(
        stem + end for end in ("ForCausalLM", "Model", "TextModel", "ForConditionalGeneration")
    )


_NORMS = Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM, Role.FINAL_NORM, Role.MTP_FINAL_NORM
QWEN4 = replace(
    QWEN3_5_MOE,
    model_type="qwen4_exp_text",
    classes=_classes("Qwen4Exp"),
    gguf=replace(
        QWEN3_5_MOE.gguf,
        name="qwen4exp",
        assumes={_GATE: "sigmoid"},
        read=_read,
        write=_write,
    ),
    names={
        **without(QWEN3_5_MOE.names, *_NORMS),
        **_stream_names("ATTENTION", "layers.{layer}.attn_hyper_connection"),
        **_stream_names("FEED_FORWARD", "layers.{layer}.mlp_hyper_connection"),
        **_stream_names("FINAL", "hyper_connection_mixer"),
        **_stream_names("MTP", "mtp.hyper_connection_mixer"),
        **in_layers(
            INDEXER_QUERY_KEY="self_attn.indexer.index_qk_proj",
            INDEXER_QUERY_NORM="self_attn.indexer.q_layernorm",
            INDEXER_KEY_NORM="self_attn.indexer.k_layernorm",
            NGRAM_KEY="ple.key_proj",
            NGRAM_VALUE="ple.value_proj",
            NGRAM_KEY_NORM="ple.norm_key",
            NGRAM_QUERY_NORM="ple.norm_query",
            NGRAM_CONVOLUTION_NORM="ple.norm_conv",
            NGRAM_CONVOLUTION="ple.conv1d",
        ),
        Role.LAYER_INPUT_TABLE: NGRAM_TABLE,
    },
    defaults={
        **QWEN3_5_MOE.defaults,
        **dict.fromkeys((*_Indexer.GGUF_KEYS, _RATIO, _GATE, "ple_embed_dim")),
        **dict.fromkeys((*_NGRAM_KEYS, NGRAM_LAYERS, NGRAM_ROWS)),
        PARTIAL: 1.0,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
    },
    layers=_layers,
    fixed={**without(QWEN3_5_MOE.fixed, _GATE), "indexer_kv_heads": (1,)},
    spell=lambda config: {**QWEN3_5_MOE.spell(config), "indexer_kv_heads": 1},
    settle=_settle,
    mtp_layer=_layer,
    multimodal_types=("qwen4_exp",),
    runs=False,
)
QWEN4_MOE = replace(
    QWEN4,
    model_type="qwen4_moe_text",
    classes=_classes("Qwen4Moe"),
    defaults={
        **QWEN4.defaults,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        _RATIO: 4,
    },
    multimodal_types=("qwen4_moe",),
)
FAMILIES = (QWEN4, QWEN4_MOE)
