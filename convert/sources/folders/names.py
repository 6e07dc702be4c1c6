"""Choosing the weights among the files of a folder or a repository, and listing the rest."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ....format.errors import A_FEW, FormatError, listed
from ...source import Source

_STEM = r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)"
_VARIANT = r"(\.[\w-]+)?"  # such as .fp16
# Not model.bin, which is what Marian, CTranslate2 and our own outputs are often called.
STANDARD_WEIGHTS = re.compile(
    rf"{_STEM}{_VARIANT}\.(safetensors|pth|pt|ckpt)|(?!model){_STEM}{_VARIANT}\.bin"
)
MISTRAL_WEIGHTS = re.compile(r"consolidated([.-].*)?\.safetensors(\.index\.json)?")
INDEX = re.compile(rf".+\.(safetensors|bin){_VARIANT}\.index{_VARIANT}\.json")
SHARD = re.compile(r"(.+-)([0-9]{5})(-of-([0-9]{5,6})(\.[\w-]+)?\.(safetensors|bin|pt|pth))")
# A rank's slices, from torch's HuggingFaceStorageWriter with save_distributed.
_RANK_SLICES = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
META_SHARD = re.compile(r"consolidated\.([0-9]{2})\.pth")
GGUF_PART = re.compile(r"(.+-)([0-9]{5})(-of-([0-9]{5})\.gguf)")
_GGML_PART = re.compile(r"(.+)\.[0-9]{1,2}")

_SAFETENSORS = r"(diffusion_pytorch_)?model"
_PICKLED = r"(diffusion_)?pytorch_model"
# In transformers' own order, then variants, then other releases' names.
_PREFERRED = (
    rf"{_SAFETENSORS}\.safetensors",
    rf"{_SAFETENSORS}\.safetensors\.index\.json",
    rf"{_PICKLED}\.bin",
    rf"{_PICKLED}\.bin\.index\.json",
    rf"{_SAFETENSORS}\.safetensors{_VARIANT}\.index{_VARIANT}\.json",
    rf"{_SAFETENSORS}{_VARIANT}\.safetensors",
    rf"{_PICKLED}\.bin{_VARIANT}\.index{_VARIANT}\.json",
    rf"{_PICKLED}{_VARIANT}\.bin",
    INDEX.pattern,
    r"(pytorch_)?model-[0-9]{5}-of-[0-9]{5,6}\.(safetensors|bin)",
    META_SHARD.pattern,
)
_ADAPTERS = (r"adapter_model\.safetensors", r"adapter_model\.bin")
_TRAINING_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|adapter_model)\b.*"
    r"|(rng_state|random_states|optimizer)_.*|.*_optim_states\.pt|\..*"
    r"|.*\.(part|partial|incomplete|crdownload|tmp)"
)
# llama.cpp's calibration statistics. A name that also states a type is a model made with them.
_IMATRIX = re.compile(r"(?!(.*[._-])?i?q[0-9])(.*[._-])?imatrix.*", re.IGNORECASE)
_TOWER_FILE = re.compile(r"(.*[._-])?mmproj([._-].*)?\.gguf", re.IGNORECASE)
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".gguf", ".npz", ".npy")

# What version control, download tools and file managers keep for themselves.
_HOUSEKEEPING = re.compile(r"\.(git.*|cache|huggingface|DS_Store|_.*)|__pycache__", re.DOTALL)
_MOST_NAMED = 40
_SETTINGS = ("config.json", "params.json")


def sibling_shards(name: str) -> list[str]:
    """Return the names of all the numbered parts that `name` is one of."""
    part = SHARD.fullmatch(name) or GGUF_PART.fullmatch(name)
    if not part:
        return [name]
    return [f"{part[1]}{number:05}{part[3]}" for number in range(1, int(part[4]) + 1)]


def _model_of(name: str, names: Collection[str]) -> str:
    """Return a label that all the parts of one model share."""
    if part := SHARD.fullmatch(name) or GGUF_PART.fullmatch(name):
        return part[1] + part[3]
    if (part := _GGML_PART.fullmatch(name)) and part[1] in names:
        return part[1]
    return META_SHARD.sub("consolidated", name)


def is_tower_file(name: str) -> bool:
    return bool(_TOWER_FILE.fullmatch(name))


def tower_file_name(name: str) -> str:
    """Name the file that holds the tower of the GGUF model in a file, or in its parts."""
    part = GGUF_PART.fullmatch(name)
    return f"mmproj-{part[1].removesuffix('-')}.gguf" if part else f"mmproj-{name}"


def tower_file_for(name: str, names: Collection[str]) -> str | None:
    """Choose among the files of a folder that has one model: by its name, or else the only one."""
    towers = list(filter(is_tower_file, names))
    if tower_file_name(name) in towers:
        return tower_file_name(name)
    return towers[0] if len(towers) == 1 and towers != [name] else None


def has_preferred_weights(names: Collection[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _PREFERRED for name in names)


def choose_weights(
    where: object, names: Collection[str], is_model: Callable[[str], bool]
) -> str | None:
    """Return the file to start from. `is_model` judges files whose names say nothing."""

    def first_match(patterns: tuple[str, ...]) -> list[str]:
        matches = ([name for name in names if re.fullmatch(p, name)] for p in patterns)
        return next(filter(None, matches), [])

    names = [name for name in names if not _IMATRIX.fullmatch(name)]
    found = (
        first_match(_PREFERRED)
        or [name for name in names if not _TRAINING_FILE.fullmatch(name) and is_model(name)]
        or first_match(_ADAPTERS)
    )
    found = [name for name in found if not is_tower_file(name)] or found
    if slices := list(filter(_RANK_SLICES.fullmatch, found)):
        raise FormatError(
            f"{where}: it holds ranks' slices ({listed(sorted(slices), A_FEW)}), and nothing that "
            "says whether all the ranks are here; save with HuggingFaceStorageWriter's "
            "enable_consolidation, or join them with torch's consolidate_safetensors_files"
        )
    models: dict[str, str] = {}
    for name in sorted(found):
        models.setdefault(_model_of(name, found), name)
    if len(models) > 1:
        raise FormatError(
            f"{where}: it holds several models ({listed(models.values())}); give the file you want"
        )
    return next(iter(models.values()), None)


def note_unused_files(source: Source, folder: Path, remote: Collection[str] = ()) -> None:
    """Name the other weights, then the rest. A subfolder with nothing carried is named once.

    `remote` lists the repository's files, where the folder has only those that were downloaded.
    """
    used = {os.path.relpath(file.path, folder).replace(os.sep, "/") for file in source.files}
    if source.format == "GGUF" and (first := source.files[0].path).parent == folder:
        # A conversion says what becomes of the tower's file.
        tower = None if remote else tower_file_for(first.name, os.listdir(folder))
        used.add(tower or tower_file_name(first.name))
    entered = {parent.as_posix() for name in used for parent in Path(name).parents} | {"."}
    names = remote or _entries(folder, entered)
    unused = sorted(filter(None, {_shortened(name, entered) for name in set(names) - used}))
    weights = [name for name in unused if name.endswith(WEIGHTS_SUFFIXES)]
    others = [name for name in unused if not name.endswith(WEIGHTS_SUFFIXES)]
    source.left_out += (listed(group, _MOST_NAMED) for group in (weights, others) if group)


def _entries(folder: Path, entered: Collection[str]) -> Iterable[str]:
    """List only the folders that something was read from: the others may be vast."""
    for inner in entered:
        if ".." not in inner.split("/"):
            for entry in os.scandir(folder / inner):
                name = Path(inner, entry.name).as_posix()
                if name not in entered:
                    yield name + "/" * os.path.isdir(entry)


def _shortened(name: str, entered: Collection[str]) -> str | None:
    parts = name.split("/")
    if any(map(_HOUSEKEEPING.fullmatch, parts)):
        return None
    folders = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((f"{folder}/" for folder in folders if folder not in entered), name)


def note_unused_config(source: Source) -> None:
    """A config beside a folder, or a file of no standard name, may be another model's."""
    for name in _SETTINGS:
        if not source.assets and os.path.isfile(source.path.parent / name):
            source.left_out.append(f"the {name} beside it (--config with its folder carries it)")
            return
