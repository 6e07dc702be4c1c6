"""Finding out whether a source is only a piece of a model."""

import glob
import math
import re
from contextlib import suppress
from pathlib import Path

from ...format.errors import A_FEW, FormatError, listed
from ...models.binding import match, misfit, stated_family
from ...models.config import CONFIG, spec_for_shapes
from ...models.gguf_metadata import spec_from_gguf
from ...models.guessing import TOKEN_EMBEDDING
from ...models.meta import FIRST_QUERY, config_of, has_meta_names
from ...models.naming import base_name, plain_name
from ...models.roles import Role
from ...models.rope import ROPE_TENSORS
from ...models.tokenizers.files import TokenizerFiles
from ..source import Source
from ..sources.folders.assets import MODULES, Folder, module_folders, parsed_json
from .adapters.reading import is_adapter
from .editing import json_asset

_HEAD_CLASS = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_LAYER = re.compile(r"\.([0-9]{1,6})\.")
_ADDED_TOKEN = re.compile(rb'"id":\s*([0-9]{1,9}),\s*"content":\s*("(?:[^"\\]|\\.)*")')
# Megatron's mp_rank_01/, DeepSpeed's mp_rank_01_… and layer_03-model_01-…, FSDP's …_rank_1.pt,
# metaseq's …-model_part-1.pt and torch's shard-00001-model-…. "rank" alone before a number is as
# likely a LoRA's, and each dp_rank holds the whole model.
_RANK = re.compile(
    r"(?:(?:[mpte]p|fsdp|world_size_[0-9]+)_rank_?|model_part-|(?<=[0-9])-model_|^shard-(?=[0-9]+-model-))([0-9]+)"
)


def what_is_lacking(source: Source) -> list[str]:
    """Return a message for each sign that the source is not a whole model."""
    problem, is_whole = (None, False) if is_adapter(source) else _against_settings(source)
    signs = [_empty_weights(source), _other_stages(source.path), _tokens_without_rows(source)]
    if not is_whole:
        signs += [_other_ranks(source.path), _meta_slices(source)]
    if folder := source.adapter_beside:
        signs.append(
            f"it has an adapter beside its weights, which may or may not be merged into them "
            f"already; --adapter {folder} merges it"
        )
    return [*source.lacks, *(f"{source.path}: {sign}" for sign in (*signs, problem) if sign)]


def _against_settings(source: Source) -> tuple[str | None, bool]:
    """Return what a model of a known family lacks, and whether it is known to be whole."""
    shapes, naming = source.shapes, source.naming
    if not naming or not any(map(naming.locate, shapes)):
        return None, False
    try:
        config = json_asset(source, CONFIG)
        if naming.kind == "gguf":
            weights = {name: shape for name, shape in shapes.items() if name not in ROPE_TENSORS}
            settings = spec_from_gguf(source.metadata, weights, source.read_vector)
        else:
            if naming.kind == "meta" and not stated_family(source.assets):
                plain = {plain_name(name): shape for name, shape in shapes.items()}
                translation = config_of(plain, source.assets, source.metadata, source.path)
                config = translation.config if translation else {}
            settings = spec_for_shapes(config)
        found = match(settings, naming, shapes)
    except FormatError:  # what reads the settings refuses them; a copy need not
        return None, False
    # Another tool's codes, or a model's own code, may hold a module under other names and shapes.
    others = list(map(base_name, found.extra))
    modules = {name.rpartition(".")[0] for name in others}
    layers = {int(layer[1]) for layer in map(_LAYER.search, others) if layer}
    is_foreign = bool(config.get("quantization_config") or config.get("auto_map"))
    has_head = _HEAD_CLASS.search(str(config.get("architectures")))
    if b'.Pooling"' in source.assets.get(MODULES, b""):  # an embedder is often saved without it
        has_head = None
    missing = {
        slot: name
        for slot, name in found.missing.items()
        if (has_head or slot.role is not Role.HEAD)
        and not (slot.layer in layers or base_name(name).rpartition(".")[0] in modules)
    }
    sliced = {
        name: wanted
        for name, wanted in found.misshapen.items()
        if math.prod(shapes[name]) < math.prod(wanted) and not (is_foreign or others)
    }
    if not (missing or sliced):
        return None, not (found.missing or found.misshapen)
    return misfit(found, settings, shapes), False


def _tokens_without_rows(source: Source) -> str | None:
    """Tokens past the embedding do no harm until a chat template writes them."""
    embeddings = [t for name, t in source.tensors.items() if TOKEN_EMBEDDING.fullmatch(name)]
    rows = max((tensor.model_shape[0] for tensor in embeddings if tensor.shape), default=0)
    files, added = TokenizerFiles(source.assets, source.path), {}
    with suppress(FormatError, LookupError, TypeError, ValueError, AttributeError):
        pipeline = source.assets.get("tokenizer.json", b"")
        listing = pipeline[: max(pipeline.find(b'"vocab"'), 0) or None]  # it comes first
        added = {int(n): parsed_json(text) for n, text in _ADDED_TOKEN.findall(listing)}
        added |= {n: token["content"] for n, token in files.configured_tokens().items()}
        if beyond := [text for n, text in added.items() if 0 < rows <= n]:
            named, templates = files.named_tokens(), "".join(files.chat_templates().values())
            written = templates + "".join(text for key, text in named.items() if key in templates)
            if used := [text for text in beyond if text in written]:
                return (
                    f"its chat template writes {listed(used, A_FEW)}, which its embedding of "
                    f"{rows} rows lacks; save the model or its adapter with the grown embeddings"
                )
    return None


def _empty_weights(source: Source) -> str | None:
    weights = [tensor for name, tensor in source.tensors.items() if name.endswith("weight")]
    empty = sum(0 in tensor.shape for tensor in weights)
    if empty < 2 or empty * 4 < len(weights):  # ZeRO-3 leaves the small ones, such as norms
        return None
    return (
        f"{empty} of {len(weights)} weights are empty, as in a DeepSpeed ZeRO-3 save that was not "
        "gathered; if so, give the DeepSpeed checkpoint's folder (global_step…)"
    )


def _other_ranks(path: Path) -> str | None:
    for place in (path, path.parent):
        for rank in _RANK.finditer(place.name):
            before, after = place.name[: rank.start(1)], place.name[rank.end(1) :]
            pattern = f"{glob.escape(before)}[0-9]*{'' if place.is_dir() else glob.escape(after)}"
            if others := sorted(set(glob.glob(pattern, root_dir=place.parent)) - {place.name}):
                return (
                    f"this is one rank of a parallel run, beside {listed(others, A_FEW)}, so its "
                    "tensors may be only slices; merge the ranks with their framework's tool first"
                )
    return None


def _other_stages(path: Path) -> str | None:
    """Early sentence-transformers models keep their main weights in a subfolder too."""
    folder = path if path.is_dir() else path.parent
    try:
        stages = module_folders(parsed_json(Folder(folder).read(MODULES)))
    except (FormatError, OSError):
        return None
    if stages.pop(folder.name, None) is None or not stages:
        return None
    return (
        f"this is one stage of a sentence-transformers model, without {listed(stages)}; to carry "
        f"those, move its files up beside {MODULES}, and make its path there empty"
    )


def _meta_slices(source: Source) -> str | None:
    """Shards are found by name, so a renamed one is read alone."""
    if not (source.format.startswith("PyTorch") and has_meta_names(source.tensors)):
        return None
    match source.tensors[FIRST_QUERY].model_shape:
        case rows, columns if 0 < rows < columns and not columns % rows:
            return (
                f"'{FIRST_QUERY}' has {rows} rows and {columns} columns, as in one of "
                f"{columns // rows} shards of a LLaMA; if so, put them all in one folder, named "
                "consolidated.00.pth and so on"
            )
    return None
