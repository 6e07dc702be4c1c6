"""Reading DeepSpeed's ZeRO checkpoints, whose f32 weights lie in the optimizer's flat partitions.

`param_shapes` lists each group's parameters in order. In stages 1 and 2 a group is one vector, cut
into a partition for each rank. In stage 3 each parameter is cut, and padded to equal shares.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ....format.dtypes import F32, DType, dtype_of
from ....format.errors import A_FEW, FormatError, counted, listed
from ....format.inputs import InputFile
from ....format.specs import round_up
from ...arrays.lazy import Concatenated, Constant
from ...arrays.strided import Strided
from ...source import Source
from ...tensors import Tensor
from ..archive import SIGNATURE, Archive
from ..bad_input import read_head, unrecognised
from ..folders.assets import Folder, check_inside
from .assembling import ALL_RANKS, FlatBuffer, Unflattened
from .tensors import Cast, Rebuilder, is_tensor
from .unpickling import Fields, Object
from .zip_checkpoint import note_unused_parts, open_checkpoint

LATEST = "latest"  # a text file that names the folder of the last save
_RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_([0-9]{1,6})_mp_rank_00_(optim|model)_states\.pt")
_SHARED_MODEL_FILE = "mp_rank_00_model_states.pt"  # of stages 1 and 2
_STATE_FILES = ("_optim_states.pt", "_model_states.pt")
_GROUP_PARTITIONS, _PARAMETER_SHARES = "single_partition_of_fp32_groups", "fp32_flat_groups"
_DESCRIBES_MODEL = re.compile(r"module|buffer_names|(frozen_)?param_\w+|shared_params")
_EXPERT_KEYS = ("ds_autoep_layers", "autoep_layers")
_Shapes = dict[str, tuple[int, ...]]


class _Optimizer(NamedTuple):
    """One rank's f32 weights."""

    ranks: int
    is_stage_3: bool
    vectors: list[Strided]
    paddings: list[tuple[int, ...]]  # elements after each parameter, by group; often absent


class _Model(NamedTuple):
    """What a rank's model file holds."""

    module: dict[str, Tensor]  # the state dict; stage 3 leaves its parameters empty
    buffers: list[str]
    groups: list[_Shapes]
    frozen_shapes: _Shapes
    frozen: dict[str, Tensor]  # whole, or in stage 3 this rank's share
    ties: dict[str, str]  # further name: the name that has the data
    others: list[str]


def is_part(name: str) -> bool:
    return bool(_RANK_FILE.fullmatch(name))


def latest_save(path: Path) -> Path:
    name = Folder(path / LATEST).read(LATEST).decode("utf-8-sig", "replace").strip()
    check_inside(name, path / LATEST)
    if not (path / name).is_dir() or (path / name) == path:
        raise FormatError(
            f"{path / LATEST}: it names the folder '{name:.200}', which is missing; give the "
            "folder of one save"
        )
    return path / name


def read(path: Path) -> Source:
    folder = Folder(path / _SHARED_MODEL_FILE)
    names = [name for name in folder.names() if name.endswith(_STATE_FILES) and name[0] != "."]
    if others := [name for name in names if not is_part(name) and name != _SHARED_MODEL_FILE]:
        raise _other_parallelism(path, listed(others, A_FEW))
    source = Source(path, "DeepSpeed ZeRO", [], {})
    (first,) = _rank_files(folder, "optim", 1, only=False)
    optimizers = [_read_optimizer(source, first)]
    ranks, is_stage_3, *_ = optimizers[0]
    optimizers += (_read_optimizer(source, f) for f in _rank_files(folder, "optim", ranks)[1:])
    if any(optimizer[:2] != (ranks, is_stage_3) for optimizer in optimizers):
        raise _mismatch(path, "the ranks disagree on their number or stage")
    files = _rank_files(folder, "model", ranks) if is_stage_3 else [folder.file(_SHARED_MODEL_FILE)]
    model = _read_model(source, files[0])

    weights = {name: _widened(model.module[name]) for name in model.buffers}
    if is_stage_3:
        frozen = [model.frozen, *(_read_model(source, file).frozen for file in files[1:])]
        weights |= _join_frozen(path, model.frozen_shapes, frozen)
        weights |= _join_shares(path, model.groups, optimizers)
    else:
        weights |= model.frozen | _cut_groups(path, model.groups, optimizers)
    weights |= {name: weights[owner] for name, owner in model.ties.items() if owner in weights}
    _set_tensors(source, model, weights)
    source.format += f" {'3' if is_stage_3 else '1 or 2'} from {counted(ranks, 'rank')}"
    source.left_out.insert(0, f"the optimizer's state ({counted(ranks, 'file')})")
    if not is_stage_3:
        source.left_out.append("module (working copies of the f32 weights that are carried)")
    source.left_out += [listed(model.others)] if model.others else []
    return source


def _set_tensors(source: Source, model: _Model, weights: dict[str, Tensor]) -> None:
    """Keep the state dict's order, and tensors found only there, such as frozen parameters."""
    lost = [n for n, tensor in model.module.items() if n not in weights and tensor.shape == (0,)]
    source.tensors = model.module | weights
    for name in lost:
        del source.tensors[name]
    if lost:
        source.left_out.append(f"{listed(lost)} (saved without data)")
        source.lacks.append(
            f"{source.path}: no rank holds {listed(lost)}, so the model is not whole unless they "
            "are tied; early DeepSpeed releases did not save frozen parameters"
        )


def _other_parallelism(path: Path, sign: str) -> FormatError:
    return FormatError(
        f"{path}: it is also split by tensor, pipeline or expert parallelism ({sign}), which is "
        "not supported; merge it with its framework's tool first"
    )


def _mismatch(path: Path, sign: str) -> FormatError:
    return FormatError(f"{path}: its files do not make up one model: {sign}; {ALL_RANKS}")


def _rank_files(folder: Folder, kind: str, ranks: int, *, only: bool = True) -> list[InputFile]:
    """Return the files of the first `ranks` ranks in order. With `only`, more are an error."""
    found = [file for file in map(_RANK_FILE.fullmatch, folder.names()) if file and file[3] == kind]
    names = {int(file[2]): file[0] for file in found}
    if (missing := next((rank for rank in range(ranks) if rank not in names), None)) is not None:
        raise FormatError(
            f"{folder.path}: rank {missing} is missing: it has no "
            f"zero_pp_rank_{missing}_mp_rank_00_{kind}_states.pt; {ALL_RANKS}"
        )
    if only and len(found) > ranks:
        raise _mismatch(folder.path, f"it has {len(found)} {kind} files for {ranks} ranks")
    return [folder.file(names[rank]) for rank in range(ranks)]


@contextmanager
def _opened(source: Source, file: InputFile) -> Iterator[tuple[dict[str, Any], Fields, Rebuilder]]:
    if not (head := read_head(file)).startswith(SIGNATURE):
        raise unrecognised(file, head)
    with Archive(file) as archive:
        checkpoint, fields = open_checkpoint(archive, keep_numbers=True), Fields(file)
        source.files.append(file)
        note_unused_parts(source, archive, checkpoint)
        yield fields.table(checkpoint.loaded.value, "state"), fields, checkpoint.rebuilder


def _read_optimizer(source: Source, file: InputFile) -> _Optimizer:
    with _opened(source, file) as (saved, fields, rebuilder):
        state = fields.table(saved.get("optimizer_state_dict"), "optimizer_state_dict")
        key = _PARAMETER_SHARES if _PARAMETER_SHARES in state else _GROUP_PARTITIONS
        tensors = [rebuilder.tensor(key, value) for value in fields.items(state.get(key), key)]
    counts = state.get("partition_count")  # one, or one for each group
    counts = counts if isinstance(counts, list) else [counts]
    ranks = max(fields.sizes(counts, "partition_count", len(counts)), default=0)
    if not ranks:
        raise fields.malformed("partition_count")
    what = "param_alignment_paddings"
    groups = [fields.items(group, what) for group in fields.items(state.get(what) or [], what)]
    paddings = [fields.sizes(group, what, len(group)) for group in groups]
    vectors = [_vector(source.path, key, tensor) for tensor in tensors]
    return _Optimizer(ranks, key == _PARAMETER_SHARES, vectors, paddings)


def _vector(path: Path, name: str, tensor: Tensor | None) -> Strided:
    if not (tensor and isinstance(tensor.array, Strided) and len(tensor.shape) == 1):
        raise _mismatch(path, f"a rank's part of '{name}' is missing, or is not a vector")
    return tensor.array


def _read_model(source: Source, file: InputFile) -> _Model:
    with _opened(source, file) as (saved, fields, rebuilder):
        if any(saved.get(key) for key in _EXPERT_KEYS):
            raise _other_parallelism(source.path, "AutoEP")

        def table(key: str) -> dict[str, Any]:
            return fields.table(saved.get(key) or Object(), key)

        def tensors(key: str) -> dict[str, Tensor]:
            return {n: rebuilder.tensor(n, v) for n, v in table(key).items() if is_tensor(v)}

        def shapes(value: Any) -> _Shapes:
            group = fields.table(value, "param_shapes")
            return {name: fields.sizes(size, f"shape of '{name}'") for name, size in group.items()}

        module, frozen = tensors("module"), tensors("frozen_param_fragments")
        buffers = fields.items(saved.get("buffer_names"), "buffer_names")
        others = [name for name in table("module") if name not in module]
        others += (k for k, v in saved.items() if v is not None and not _DESCRIBES_MODEL.match(k))
        return _Model(
            module,
            [name for name in buffers if isinstance(name, str) and name in module],
            list(map(shapes, fields.items(saved.get("param_shapes"), "param_shapes"))),
            shapes(saved.get("frozen_param_shapes") or Object()),
            frozen,
            {name: to for name, to in table("shared_params").items() if isinstance(to, str)},
            others,
        )


def _widened(buffer: Tensor) -> Tensor:
    """Widen 16-bit buffers to the weights' type, as DeepSpeed's zero_to_fp32.py does."""
    is_narrow = buffer.dtype.name in ("f16", "bf16")
    return Tensor(F32, Cast(buffer.array, F32.array_dtype)) if is_narrow else buffer


def _parameter(path: Path, name: str, shape: tuple[int, ...], pieces: list[Strided]) -> Tensor:
    elements = {piece.dtype for piece in pieces}
    if sum(piece.shape[0] for piece in pieces) < math.prod(shape) or len(elements) > 1:
        raise _mismatch(path, f"the ranks' parts do not fill '{name}'")
    dtype: DType = (dtype_of(elements.pop()) if elements else None) or F32
    if 0 in shape:
        return Tensor(dtype, Constant(b"", dtype.array_dtype, shape))
    return Tensor(dtype, Unflattened(Concatenated(tuple(pieces), 0), shape))


def _cut_groups(path: Path, groups: list[_Shapes], ranks: list[_Optimizer]) -> dict[str, Tensor]:
    paddings = ranks[0].paddings or [(0,) * len(shapes) for shapes in groups]
    if any(len(rank.vectors) != len(groups) for rank in ranks) or (
        list(map(len, paddings)) != list(map(len, groups))
    ):
        raise _mismatch(path, "the optimizer's groups are not the model's")
    tensors = {}
    for number, shapes in enumerate(groups):
        flat = FlatBuffer(rank.vectors[number] for rank in ranks)
        size = flat.left
        for (name, shape), padding in zip(shapes.items(), paddings[number], strict=True):
            tensors[name] = _parameter(path, name, shape, flat.take(math.prod(shape)))
            flat.take(padding)
        alignment = 2 * len(ranks)  # of a group's end
        if round_up(size - flat.left, alignment) != round_up(size, alignment):
            raise _mismatch(path, f"group {number} has {flat.left} values that no parameter takes")
    return tensors


def _join_shares(path: Path, groups: list[_Shapes], ranks: list[_Optimizer]) -> dict[str, Tensor]:
    flats = [FlatBuffer(rank.vectors) for rank in ranks]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    shares = {name: -(-math.prod(shape) // len(ranks)) for name, shape in shapes.items()}
    if {flat.left for flat in flats} != {sum(shares.values())}:
        raise _mismatch(path, f"not every rank holds {sum(shares.values())} values")
    return {
        name: _parameter(path, name, shape, [p for flat in flats for p in flat.take(shares[name])])
        for name, shape in shapes.items()
    }


def _join_frozen(path: Path, shapes: _Shapes, ranks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        name: _parameter(path, name, shape, [_vector(path, name, r.get(name)) for r in ranks])
        for name, shape in shapes.items()
    }
