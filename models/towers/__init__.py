"""Towers: the encoders that a multimodal model has beside its language model.

llama.cpp keeps them in a second file, which it calls mmproj. As with a language model, an export
writes the keys, reads them back as llama.cpp does, and refuses settings that came back changed.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...format.errors import A_FEW, FormatError, listed
from ..config import CONFIG
from ..family import Json, Shapes
from ..moves import Reshape
from ..naming import base_name, is_computed
from ..values import (
    IncompleteModelError,
    UnsupportedModelError,
    Values,
    parse_json_object,
    raising_if_malformed,
)
from . import encoders
from .encoders import TEXT_WIDTH, Encoder, Link

IMAGES, PROCESSOR = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (IMAGES, PROCESSOR, f"video_{IMAGES}")
# JSON of those files and of config.json, less its text_config. llama.cpp does not read it.
FILES_KEY = "llama_convert.tower_files"
_HALVES = [0.5] * 3, [0.5] * 3
_CLIPS = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_UNNORMALISED = [0.0] * 3, [1.0] * 3
_GELUS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # within 0.001 of one another
_UP_OR_DOWN = re.compile(r"ffn_(up|down)")
_TILED_SIZE = "clip.vision.preproc_image_size"  # what an image's longest edge is scaled to


@dataclass(frozen=True)
class Multimodal:
    """One of transformers' classes that joins encoders to a language model."""

    model_type: str
    name: str  # of its classes, before "ForConditionalGeneration"
    encoders: tuple[Encoder, ...]
    architectures: tuple[str, ...]  # GGUF's, of the language model
    tokens: Mapping[str, str]  # config.json's key for a token's id: the token
    # Returns the processor's files, less the mean and deviation, from the image encoder's settings.
    processor: Callable[[Values], tuple[Json, Json]]
    normalisation: tuple[list[float], list[float]] = _HALVES  # of its releases: mean, deviation
    # What stands before the names of the encoders, the language model and its head.
    prefixes: tuple[str, str, str] = ("model.", "model.language_model.", "")


def _processor(name: str, images: str, **settings: Any) -> dict[str, Any]:
    return {"processor_class": f"{name}Processor", "image_processor_type": images, **settings}


def _idefics3_processor(settings: Values) -> tuple[Json, Json]:
    size = settings.count("image_size")
    side = size // settings.count("patch_size") // settings.count("scale_factor")
    sizes = {
        "size": {"longest_edge": settings.count(_TILED_SIZE, size)},
        "max_image_size": {"longest_edge": size},
    }
    return _processor("Idefics3", "Idefics3ImageProcessor", **sizes), {"image_seq_len": side**2}


def _gemma3_processor(settings: Values) -> tuple[Json, Json]:
    size = dict.fromkeys(("height", "width"), settings.count("image_size"))
    length = {"image_seq_length": settings.count("mm_tokens_per_image")}
    return _processor("Gemma3", "Gemma3ImageProcessor", size=size), length


def _gemma4_processor(settings: Values) -> tuple[Json, Json]:
    sizes = {key: settings.count(key) for key in ("patch_size", "pooling_kernel_size")}
    extractor = {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}
    return _processor("Gemma4", "Gemma4ImageProcessor", **sizes, **extractor), {}


def _qwen_processor(name: str) -> Callable[[Values], tuple[Json, Json]]:
    images = _processor(name, "Qwen2VLImageProcessor", merge_size=2, temporal_patch_size=2)
    return lambda settings: (images | {"patch_size": settings.count("patch_size")}, {})


def _pixtral_processor(settings: Values) -> tuple[Json, Json]:
    sizes = {key: settings.count(key) for key in ("patch_size", "spatial_merge_size")}
    size = {"longest_edge": settings.count("image_size")}
    images = _processor("Pixtral", "PixtralImageProcessor", size=size)
    return images | {"patch_size": sizes["patch_size"]}, sizes


_NESTED = ("", "language_model.model.", "language_model.")
_IDEFICS3 = Multimodal(
    "idefics3",
    "Idefics3",
    (encoders.IDEFICS3,),
    ("llama",),
    {"image_token_id": "<image>"},
    _idefics3_processor,
    prefixes=("model.", "model.text_model.", ""),
)
_QWEN3 = Multimodal(
    "qwen3_vl",
    "Qwen3VL",
    (encoders.QWEN3,),
    ("qwen3vl",),
    {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    _qwen_processor("Qwen3VL"),
)
_QWEN3_5 = replace(_QWEN3, encoders=(encoders.QWEN3_5,))
# Where several fit a pair of files, the first gets it.
_KNOWN = (
    _IDEFICS3,
    replace(_IDEFICS3, model_type="smolvlm", name="SmolVLM"),
    Multimodal(
        "gemma3",
        "Gemma3",
        (encoders.GEMMA3,),
        ("gemma3",),
        {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        _gemma3_processor,
        prefixes=_NESTED,
    ),
    Multimodal(
        "gemma4",
        "Gemma4",
        (encoders.GEMMA4, encoders.GEMMA4_AUDIO),
        ("gemma4",),
        {
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "boa_token_id": "<|audio>",
            "eoa_token_index": "<audio|>",
            "audio_token_id": "<|audio|>",
        },
        _gemma4_processor,
        _UNNORMALISED,
    ),
    Multimodal(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        (encoders.QWEN2_5,),
        ("qwen2vl",),
        _QWEN3.tokens,
        _qwen_processor("Qwen2_5_VL"),
        _CLIPS,
        ("", "model.", ""),
    ),
    _QWEN3,
    replace(_QWEN3, model_type="qwen3_vl_moe", name="Qwen3VLMoe", architectures=("qwen3vlmoe",)),
    replace(_QWEN3_5, model_type="qwen3_5", name="Qwen3_5", architectures=("qwen35",)),
    replace(_QWEN3_5, model_type="qwen3_5_moe", name="Qwen3_5Moe", architectures=("qwen35moe",)),
    replace(_QWEN3_5, model_type="qwen4_exp", name="Qwen4Exp", architectures=("qwen4exp",)),
    replace(_QWEN3_5, model_type="qwen4_moe", name="Qwen4Moe", architectures=("qwen4exp",)),
    Multimodal(
        "mistral3",
        "Mistral3",
        (encoders.PIXTRAL,),
        ("llama", "mistral3"),
        {"image_token_index": "[IMG]"},
        _pixtral_processor,
        _CLIPS,
        _NESTED,
    ),
)
MULTIMODAL = {model.model_type: model for model in _KNOWN}


class Tower(NamedTuple):
    """All of one model's encoders."""

    model: Multimodal
    links: list[Link]  # under the names that the checkpoint has, or is to have
    keys: dict[str, Any]  # GGUF's
    files: dict[str, Json]  # config.json less its text_config, and the processor's files
    embeddings: dict[str, str]  # as in `Encoder`
    notices: list[str]


def module_of(name: str) -> str:
    return base_name(name).partition(".")[0]


def _matched(name: str) -> str:
    """transformers 5 leaves out a module that SigLIP's releases have in their names."""
    return base_name(name).replace(".vision_model.", ".")


def tower_of_checkpoint(
    model: Multimodal, assets: Mapping[str, bytes], shapes: Shapes, text_width: int
) -> Tower:
    """Check the tensors of the model's encoders against its config, and work out GGUF's keys."""
    config = parse_json_object(assets[CONFIG], CONFIG, "it")
    files = {n: parse_json_object(assets[n], n, "it") for n in PROCESSOR_FILES if n in assets}
    config = {key: value for key, value in config.items() if key != "text_config"}
    tower = Tower(model, [], {}, files | {CONFIG: config}, {}, [])
    names = {_matched(name): name for name in shapes if not is_computed(name)}
    for encoder in model.encoders:
        section, found = f"{encoder.section}_config", []
        own = {key: name for key, name in names.items() if module_of(name) in encoder.parts}
        if not own:
            config[section] = None
            continue
        settings = _settings(encoder, config, text_width)
        links = _links(encoder, settings, swapped=None)
        keys = _keys(encoder, settings)
        kept = _read(encoder, keys, {s: stored_shape(link) for link in links for s in link.stored})
        _check_kept(encoder, settings, kept)
        for link in links:
            found.append(link._replace(name=own.pop(_matched(link.name), link.name)))
        extra = [name for key, name in own.items() if not key.startswith(encoder.unused)]
        _check_tensors(encoder, {link.name: link.shape for link in found}, shapes, extra)
        if own:
            tower.notices.append(f"left out what the model never reads: {listed(own, A_FEW)}")
        implied = {key: value for key, value in kept.items() if key not in settings.table}
        config[section] = {**(config.get(section) or {}), **implied}
        tower.links.extend(found)
        tower.keys.update(keys)
        tower.embeddings.update(encoder.embeddings)
    tower.keys.update(_image_keys(tower))
    return tower


def stored_shape(link: Link) -> tuple[int, ...]:
    """Return the shape of each of GGUF's tensors, which has no scalars."""
    shape = list(link.shape or (1,))
    shape[link.axis] //= len(link.stored)
    reshaped = (move.new for move in reversed(link.moves) if isinstance(move, Reshape))
    return next(reshaped, tuple(shape))


def _settings(encoder: Encoder, config: Json, text_width: int) -> Values:
    section = Values(config, CONFIG).section(f"{encoder.section}_config")
    stated = {**section.table, **section.section("rope_parameters").table}
    table = {key: stated.get(key, default) for key, default in encoder.defaults.items()}
    table |= {key: config.get(key, default) for key, default in encoder.outer.items()}
    what = f"{CONFIG}'s {encoder.section}_config"
    return Values({**table, **encoder.settle(Values(table, what)), TEXT_WIDTH: text_width}, what)


def _links(encoder: Encoder, settings: Values, *, swapped: bool | None) -> list[Link]:
    """Unless told, swap ffn_up and ffn_down just where llama.cpp will take them to be swapped."""
    if swapped is None:
        swapped = settings.get("hidden_size") == settings.get("intermediate_size")
    links = list(encoder.links(settings))
    if not (swapped and encoder.may_swap):
        return links

    def other(name: str) -> str:
        return _UP_OR_DOWN.sub(lambda found: "ffn_down" if found[1] == "up" else "ffn_up", name)

    return [link._replace(stored=tuple(map(other, link.stored))) for link in links]


def _keys(encoder: Encoder, settings: Values) -> dict[str, Any]:
    own = {"projection_dim": settings.count(TEXT_WIDTH), **encoder.write(settings)}
    for key, name in encoder.keys.items():
        own[name] = settings.number(key) if key.endswith("_eps") else settings.count(key)
    keys = {f"clip.{encoder.section}.{name}": value for name, value in own.items()}
    keys[f"clip.has_{encoder.section}_encoder"] = True
    # The plain key holds for every encoder in the file, and is all that older readers know.
    is_shared = encoder in (encoders.GEMMA4, encoders.GEMMA4_AUDIO)
    keys[f"clip.{f'{encoder.section}.' * is_shared}projector_type"] = encoder.projector
    if encoder.section == "vision":
        activation = settings.get(encoder.activation) if encoder.activation else "gelu"
        keys["clip.use_silu" if activation == "silu" else "clip.use_gelu"] = True
    return keys


def _read(encoder: Encoder, metadata: Json, shapes: Shapes) -> dict[str, Any]:
    """Return the settings that llama.cpp runs an encoder with."""
    prefix = f"clip.{encoder.section}."
    table = {key.removeprefix(prefix): value for key, value in metadata.items()}
    keys = Values(table, "the tower's file")
    settings = {**encoder.defaults, **encoder.outer}
    for key, name in encoder.keys.items():
        if key == "intermediate_size":  # early files misstate it, and llama.cpp does not use it
            sides = shapes["v.blk.0.ffn_up.weight"]
            settings[key] = math.prod(sides) // keys.count("embedding_length")
        else:
            settings[key] = keys.number(name) if key.endswith("_eps") else keys.count(name)
    if key := encoder.activation or "":
        usual = settings[key] if settings[key] in _GELUS else "gelu"
        others = "silu" if keys.get("clip.use_silu") else "quick_gelu"
        settings[key] = usual if keys.get("clip.use_gelu") else others
    return settings | dict(encoder.read(keys, shapes))


def _check_kept(encoder: Encoder, given: Values, kept: Json) -> None:
    changed = [
        f"'{key}': {value!r:.80} as {kept[key]!r:.80}"
        for key, value in given.table.items()
        if key in kept and value != kept[key] and not (value in _GELUS and kept[key] in _GELUS)
    ]
    if changed:
        raise UnsupportedModelError(
            f"llama.cpp would run its {encoder.section} tower with {', '.join(changed)}"
        )


def _check_tensors(encoder: Encoder, wanted: Shapes, shapes: Shapes, extra: Sequence[str]) -> None:
    problems = {
        "missing": [name for name in wanted if name not in shapes],
        "extra": extra,
        "misshapen": [
            f"{name} has shape {shapes[name]}, not {shape}"
            for name, shape in wanted.items()
            if shapes.get(name, shape) != shape
        ],
    }
    if lists := [f"{len(n)} {kind} ({listed(n, A_FEW)})" for kind, n in problems.items() if n]:
        raise IncompleteModelError(
            f"its {encoder.section} tower's tensors do not fit its settings: {'; '.join(lists)}"
        )


def _image_keys(tower: Tower) -> dict[str, Any]:
    """Of the processor's settings, llama.cpp takes only these from the file."""
    if "clip.has_vision_encoder" not in tower.keys:
        return {}
    newer = Values(tower.files.get(PROCESSOR, {}), PROCESSOR).section("image_processor")
    stated = Values({**tower.files.get(IMAGES, {}), **newer.table}, IMAGES)
    if not stated.table:
        tower.notices.append(f"it has no {IMAGES}, so images are normalised as in its releases")
    keys: dict[str, Any] = {}
    is_plain = stated.get("do_normalize") is False
    usual = _UNNORMALISED if is_plain else tower.model.normalisation
    for key, default in zip(("image_mean", "image_std"), usual, strict=True):
        value = default if is_plain else stated.get(key, default)
        values = value if isinstance(value, list) else [value] * 3
        if len(values) != 3 or not all(type(v) in (int, float) and abs(v) < 1e9 for v in values):
            raise stated.wrong(key, "three numbers")
        keys[f"clip.vision.{key}"] = list(map(float, values))
    if encoders.IDEFICS3 in tower.model.encoders:
        tile = tower.keys["clip.vision.image_size"]
        is_whole = stated.get("do_image_splitting") is False
        keys[_TILED_SIZE] = tile if is_whole else stated.section("size").count("longest_edge", tile)
    return keys


def tower_of_gguf(
    metadata: Json, shapes: Shapes, architecture: str, text_width: int, tokens: Sequence[str]
) -> Tower:
    """Recognise an mmproj file, and check that it belongs with a language model like this one."""
    projectors = {
        section: metadata.get("clip.projector_type")
        or metadata.get(f"clip.{section}.projector_type")
        for section in ("vision", "audio")
        if metadata.get(f"clip.has_{section}_encoder")
    }

    def stated(model: Multimodal) -> list[Encoder]:
        return [e for e in model.encoders if projectors.get(e.section) == e.projector]

    known = [model for model in _KNOWN if projectors and len(stated(model)) == len(projectors)]
    if not known:
        kinds = " and ".join(f"{kind!s:.80}" for kind in projectors.values()) or "no stated type"
        raise UnsupportedModelError(f"it holds a tower that is not known ({kinds})")
    models = [model for model in known if architecture in model.architectures]
    widths = {
        metadata.get(f"clip.{section}.projection_dim") == text_width for section in projectors
    }
    if not (models and all(widths)):
        raise FormatError(f"it is not the tower of a {architecture} of width {text_width}")

    with raising_if_malformed(FormatError, "its list of tensors or settings"):
        carried = json.loads(metadata.get(FILES_KEY, "{}"))
        files = {
            name: dict(carried[name]) for name in (CONFIG, *PROCESSOR_FILES) if name in carried
        }
        model_type = files.get(CONFIG, {}).get("model_type")
        model = next((model for model in models if model.model_type == model_type), models[0])
        kept = {encoder: _read(encoder, metadata, shapes) for encoder in stated(model)}
        is_swapped = shapes.get("v.blk.0.ffn_down.weight", [0])[-1] == metadata.get(
            "clip.vision.embedding_length"
        )
    tower = Tower(model, [], {}, _files_for(model, kept, metadata, tokens) | files, {}, [])
    for encoder, table in kept.items():
        settings = Values(table | {TEXT_WIDTH: text_width}, "the tower's file")
        links = _links(encoder, settings, swapped=is_swapped)
        _check_tensors(encoder, {s: stored_shape(k) for k in links for s in k.stored}, shapes, [])
        tower.links.extend(link._replace(name=model.prefixes[0] + link.name) for link in links)
        tower.embeddings.update(encoder.embeddings)
    used = {name for link in tower.links for name in link.stored} | tower.embeddings.keys()
    _check_tensors(model.encoders[0], {}, shapes, [name for name in shapes if name not in used])
    return tower


def _files_for(
    model: Multimodal, kept: Mapping[Encoder, Json], metadata: Json, tokens: Sequence[str]
) -> dict[str, Json]:
    """Return the files that GGUF's own keys imply, which is all that another tool's file has."""
    config: dict[str, Any] = {
        "architectures": [f"{model.name}ForConditionalGeneration"],
        "model_type": model.model_type,
    }
    config |= {key: tokens.index(text) for key, text in model.tokens.items() if text in tokens}
    files: dict[str, Json] = {CONFIG: config}
    for encoder, table in kept.items():
        config |= {key: table[key] for key in encoder.outer}
        own = {key: value for key, value in table.items() if key not in encoder.outer}
        config[f"{encoder.section}_config"] = own
        if encoder.section == "vision":
            images, processor = model.processor(Values({**metadata, **table}, "the tower's file"))
            levels = {
                key: metadata.get(f"clip.vision.{key}") for key in ("image_mean", "image_std")
            }
            files[IMAGES] = {**images, **levels}
            files[PROCESSOR] = {"processor_class": images["processor_class"], **processor}
    return files
