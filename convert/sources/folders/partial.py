"""Signs that a source holds only part of a model. None is proof, so each is a warning."""

import glob
import re
from pathlib import Path

from ....format.errors import FormatError
from ....format.wording import A_FEW, listed
from ....models.meta import FIRST_QUERY, has_meta_names
from ...tensors import Source
from .asset_names import MODULES, module_folders, parsed_json
from .assets import Folder

# Megatron's mp_rank_01/, DeepSpeed's mp_rank_01_… and layer_03-model_01-…, FSDP's …_rank_1.pt,
# metaseq's …-model_part-1.pt and torch's shard-00001-model-…. "rank" alone before a number is as
# likely a LoRA's.
_RANK = re.compile(
    r"(?:(?:[dmpt]p|fsdp|world_size_[0-9]+)_rank_?|model_part-|(?<=[0-9])-model_|^shard-(?=[0-9]+-model-))([0-9]+)"
)


def warn_if_partial(source: Source) -> None:
    signs = (
        _empty_weights(source),
        _other_ranks(source.path),
        _other_stages(source.path),
        _meta_slices(source),
    )
    source.warnings += (f"{source.path}: {sign}" for sign in signs if sign)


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
