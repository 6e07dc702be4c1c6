"""How Meta's Llama checkpoints relate to Hugging Face's: settings and row order."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..format.errors import FormatError
from .families.meta import LLAMA
from .families.mistral import MISTRAL
from .rope import ORIGINAL_CONTEXT
from .values import UnsupportedModelError, Values, parse_json_object

Shapes = Mapping[str, tuple[int, ...]]

FIRST_QUERY = "layers.0.attention.wq.weight"
PARAMS = "params.json"
_LAYER_TENSOR = re.compile(r"layers\.(?P<layer>0|[1-9][0-9]{0,5})\.(?P<module>.+)\.weight")

# Settings that are read here or that only restate the tensors' shapes.
KNOWN_PARAMS = frozenset(
    {"dim", "n_layers", "n_heads", "n_kv_heads", "norm_eps", "vocab_size", "rope_theta"}
    | {"use_scaled_rope", "rope_scaling_factor", "max_seq_len", "max_batch_size"}
    | {"multiple_of", "ffn_dim_multiplier", "head_dim", "hidden_dim", "sliding_window"}
    | {"yarn", "max_position_embeddings", "tied_embeddings", "model_parallel_size", "dropout"}
)
_DEFAULT_THETA = 10_000.0
_CODE_LLAMA_THETA = 1_000_000.0
_CODE_LLAMA_VOCABULARY = 32_016
_LLAMA3_THETA = 500_000.0
_LLAMA3_VOCABULARY = 128_256
_LLAMA3_CONTEXT = 8192
_SCALED_CONTEXT = 131_072
# (width, layers) of Llama 3.2 1B and 3B, then 3.1 8B, 70B and 405B, as Hugging Face has them.
_ROPE_FACTORS = {
    (2048, 16): 32.0,
    (3072, 28): 32.0,
    (4096, 32): 8.0,
    (8192, 80): 8.0,
    (16384, 126): 8.0,
}
_META_ROPE_FACTOR = 8.0


class Translation(NamedTuple):
    config: dict[str, Any]  # the content of a config.json
    notices: list[str]  # what had to be assumed; show these to the user


def has_meta_names(names: Collection[str]) -> bool:
    return "tok_embeddings.weight" in names and FIRST_QUERY in names


def config_of(
    shapes: Shapes, assets: Mapping[str, bytes], metadata: Mapping[str, Any], where: object
) -> Translation | None:
    """Translate the model's params.json or, failing that, the header of a legacy ggml file."""
    params, notices = parse_json_object(assets.get(PARAMS, b"{}"), where, PARAMS), []
    if not params and "ggml.n_embd" in metadata:
        params = _legacy_params(Values(metadata, "the ggml header"), shapes)
        notices.append(
            "ggml files do not store the norms' epsilon or RoPE's base; using "
            f"{params['norm_eps']:g} and {params['rope_theta']:g}. If the model has others, put "
            "its params.json beside the file"
        )
    elif PARAMS not in assets:
        return None
    config, assumed = hugging_face_config(params, shapes, where)
    return Translation(config, notices + assumed)


def _legacy_params(header: Values, shapes: Shapes) -> dict[str, Any]:
    width, heads = header.count("ggml.n_embd"), header.count("ggml.n_head")
    key_rows = (shapes.get("layers.0.attention.wk.weight") or (width,))[0]
    # Code Llama shows in its tokens, and Llama 2 70B in its shared key heads.
    is_code_llama = header.get("ggml.n_vocab") == _CODE_LLAMA_VOCABULARY
    is_later = is_code_llama or (key_rows < width and header.get("ggml.n_vocab") == 32_000)
    return {
        "rope_theta": _CODE_LLAMA_THETA if is_code_llama else _DEFAULT_THETA,
        "dim": width,
        "n_layers": header.count("ggml.n_layer"),
        "n_heads": heads,
        "n_kv_heads": key_rows * heads // width,
        "norm_eps": 1e-5 if is_later else LLAMA.defaults["rms_norm_eps"],
        "max_seq_len": LLAMA.defaults["max_position_embeddings"],
    }


def hugging_face_config(params: Mapping[str, Any], shapes: Shapes, where: object) -> Translation:
    """Translate params.json. `shapes` has Meta's names; `where` opens each error message."""

    def setting(key: str, default: float | None = None) -> float:
        value: Any = params.get(key)
        if value is None and (key != "rope_theta" or key not in params):
            value = default  # a null base does not say that it is the usual one
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise FormatError(
                f"{where}: params.json needs a positive number as '{key}', found {value!r}; "
                "mend it and convert again"
            )
        return float(value)

    def matrix(name: str) -> tuple[int, ...]:
        if len(shapes.get(name, ())) != 2 or 0 in shapes[name]:
            raise FormatError(f"{where}: matrix '{name}' is missing; convert the whole checkpoint")
        return shapes[name]

    vocabulary, width = matrix("tok_embeddings.weight")
    layers = len({match["layer"] for match in map(_LAYER_TENSOR.fullmatch, shapes) if match})
    heads = math.ceil(setting("n_heads"))
    kv_heads = math.ceil(setting("n_kv_heads", heads))
    query_rows = matrix(FIRST_QUERY)[0]
    head_width = query_rows // heads
    found = {
        "dim": (setting("dim"), width),
        "n_layers": (setting("n_layers"), layers),
        "n_heads": (heads * (head_width - head_width % 2), query_rows),
        "n_kv_heads": (kv_heads * head_width, matrix("layers.0.attention.wk.weight")[0]),
    }
    for key, (stated, actual) in found.items():
        if stated != actual:
            raise FormatError(
                f"{where}: '{key}' in params.json does not fit the tensors; "
                "convert all of the model's shards, with its own params.json"
            )

    for key in params.keys() - KNOWN_PARAMS:
        if params[key] not in (None, False, {}):
            raise UnsupportedModelError(
                f"{where}: '{key:.80}' in params.json is not supported; start from the model's "
                "Hugging Face release or, if the key does not change the model, remove it"
            )
    notices = []
    theta = setting("rope_theta", _DEFAULT_THETA)
    scaling = None
    if params.get("use_scaled_rope"):
        factor = _ROPE_FACTORS.get((width, layers))
        if factor is None and params.get("rope_scaling_factor") is None:
            notices.append(
                f"params.json has no 'rope_scaling_factor'; using {_META_ROPE_FACTOR:g}, "
                "as Meta's code does"
            )
        scaling = _rope_scaling(setting("rope_scaling_factor", factor or _META_ROPE_FACTOR))
    context = _SCALED_CONTEXT if scaling else _released_context(theta, vocabulary, heads > kv_heads)
    if params.get("yarn"):
        scaling = _yarn(Values(params, f"{where}: {PARAMS}").section("yarn"))
        context = int(scaling["factor"] * scaling[ORIGINAL_CONTEXT])
    if params.get("max_position_embeddings") is not None:
        context = int(setting("max_position_embeddings"))
    if context is None:
        context = 2048  # LLaMA 1's, the shortest
        if params.get("max_seq_len") is None:
            notices.append(
                f"params.json does not give the context length; using {context}. "
                'For Llama 2, add "max_seq_len": 4096 to it and convert again'
            )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": matrix("layers.0.feed_forward.w1.weight")[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_width,
        "hidden_act": "silu",
        "rms_norm_eps": setting("norm_eps"),
        "max_position_embeddings": int(setting("max_seq_len", context)),
        "rope_theta": theta,
        "rope_scaling": scaling,
        "tie_word_embeddings": "output.weight" not in shapes,
        **_special_tokens(vocabulary, scaled=bool(params.get("use_scaled_rope"))),
    }
    if params.get("sliding_window") is not None:  # Mistral's own releases have Meta's names too
        config |= {
            "architectures": [MISTRAL.classes[0]],
            "model_type": MISTRAL.model_type,
            "sliding_window": int(setting("sliding_window")),
        }
    return Translation(config, notices)


def _rope_scaling(factor: float) -> dict[str, Any]:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }


def _yarn(stated: Values) -> dict[str, Any]:
    """Translate Mistral's names for YaRN's parameters."""
    for key in stated.table.keys() - {"factor", ORIGINAL_CONTEXT, "alpha", "beta", "apply_scale"}:
        raise UnsupportedModelError(f"{stated.what}: '{key:.80}' of 'yarn' is not supported")
    return {
        "rope_type": "yarn",
        "factor": stated.number("factor"),
        ORIGINAL_CONTEXT: stated.count(ORIGINAL_CONTEXT),
        "beta_slow": stated.number("alpha", 1),
        "beta_fast": stated.number("beta", 32),
        **({} if stated.get("apply_scale", True) else {"attention_factor": 1.0}),
    }


def _released_context(theta: float, vocabulary: int, shares_heads: bool) -> int | None:
    """Recognise a release. LLaMA 1 and the smaller Llama 2 models cannot be told apart."""
    if theta == _LLAMA3_THETA and vocabulary == _LLAMA3_VOCABULARY:
        return _LLAMA3_CONTEXT
    if theta == _CODE_LLAMA_THETA and vocabulary in (32_000, _CODE_LLAMA_VOCABULARY):
        return 16_384
    if theta == _DEFAULT_THETA and vocabulary == 32_000 and shares_heads:
        return 4096  # Llama 2 70B
    return None


def _special_tokens(vocabulary: int, *, scaled: bool) -> dict[str, Any]:
    if vocabulary != _LLAMA3_VOCABULARY:
        return {"bos_token_id": 1, "eos_token_id": 2}
    # End of text, of a message (from 3.1 on) and of a turn.
    ends = [128_001, 128_008, 128_009] if scaled else [128_001, 128_009]
    return {"bos_token_id": 128_000, "eos_token_id": ends}
