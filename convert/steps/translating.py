"""Giving a model's tensors the names and the arrangement of another format, lazily."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...format.dtypes import BF16, F32, Array
from ...format.errors import A_FEW, FormatError, counted, listed, with_count
from ...format.gguf import TYPES_ASSET
from ...format.inputs import Region
from ...format.pieces import Box
from ...models.binding import has_gguf_names, other_part, stated_family
from ...models.config import CONFIG
from ...models.differences import config_for_gguf, generation_config_for_gguf
from ...models.moves import AgainstZero, Interleave, Move, Reshape, SkipRows, Transpose
from ...models.naming import Naming, hugging_face_naming
from ...models.roles import Role
from ...models.sentence import SENTENCE_TENSORS, sentence_files, without_rerank_key
from ...models.tokenizers.files import has_vocabulary
from ...models.tokenizers.from_gguf import has_gguf_tokenizer, tokenizer_assets
from ...models.translation import Part, Recipe, translate
from ..arrays.lazy import Concatenated, Constant, Derived, LazyArray, Transposed
from ..arrays.reader import Reader
from ..arrays.views import Interleaved, Mapped, Member, Reshaped, Rows, Stacked
from ..source import Source
from ..tensors import Tensor, as_floats, cast, computed, is_computed

# Until April 2024, each of a mixture's experts was a tensor of its own.
_ONE_EXPERT = re.compile(r"(blk\.[0-9]+\.ffn_(?:gate|up|down))\.([0-9]{1,6})\.weight")


def translated(source: Source, target: Naming) -> Source:
    """Quantised tensors keep their blocks wherever only whole blocks move.

    Parts of one result that differ in type become f32, which holds each of them exactly.
    """
    recipes = translate(source.binding, target)
    tensors = {name: follow(recipe, source.tensors) for name, recipe in recipes.items()}
    names = {recipe.slot: name for name, recipe in recipes.items()}
    bound = replace(source.binding, naming=target, names=names, left_out=())
    origins = {name: recipe.origins for name, recipe in recipes.items()}
    return replace(source, tensors=tensors, bound=bound, origins=origins)


def follow(recipe: Recipe, tensors: dict[str, Tensor]) -> Tensor:
    members = [[_part(part, tensors[part.name]) for part in parts] for parts in recipe.parts]
    pieces = [piece for parts in members for piece in parts]
    is_alike = len({(piece.dtype, piece.multiplier, piece.transposed) for piece in pieces}) == 1
    in_f32 = pieces[1:] and (not is_alike or any(map(is_computed, pieces)) or pieces[0].transposed)
    if in_f32:
        members = [[cast(piece, F32) for piece in parts] for parts in members]
    axis = len(pieces[0].shape) + recipe.parts[0][0].axis
    arrays = [
        Concatenated(tuple(piece.array for piece in parts), axis) if parts[1:] else parts[0].array
        for parts in members
    ]
    tensor = replace(
        members[0][0], array=Stacked(arrays[0], tuple(arrays)) if arrays[1:] else arrays[0]
    )
    tensor = computed(tensor.array, pieces[0].dtype) if in_f32 and is_alike else tensor
    for move in recipe.moves:
        tensor = moved(tensor, move)
    # A mixture may have one expert, and GGUF stores a matrix of one row as a vector.
    if len(tensor.shape) < len(recipe.shape):
        return replace(tensor, array=Stacked(tensor.array, (tensor.array,)))
    return tensor


def _part(part: Part, tensor: Tensor) -> Tensor:
    if is_computed(tensor):
        return computed(_part(part, as_floats(tensor)).array, tensor.dtype)
    if part.expert is not None:
        tensor = replace(tensor, array=Member(tensor.array, part.expert))
    for move in part.before:
        tensor = moved(tensor, move)
    if part.rows is not None:
        if tensor.transposed or part.axis == -1:  # its blocks run across the outputs
            tensor = as_floats(tensor)
        tensor = replace(tensor, array=Rows(tensor.array, part.rows, len(tensor.shape) + part.axis))
    for move in part.after:
        tensor = moved(tensor, move)
    return tensor


def moved(tensor: Tensor, move: Move) -> Tensor:
    if is_computed(tensor):
        return computed(moved(as_floats(tensor), move).array, tensor.dtype)
    array, block = tensor.array, tensor.dtype.block_elements
    match move:
        case Transpose() if tensor.dtype.is_quantized:
            return replace(tensor, transposed=not tensor.transposed)
        case Transpose():
            return replace(
                tensor, array=array.inner if isinstance(array, Transposed) else Transposed(array)
            )
        case Interleave() | Reshape() if tensor.transposed:
            pass
        case Interleave(axis=-1):
            if not any(
                n % block for n in (move.start, *(size // move.groups for size in move.sizes))
            ):
                sizes = tuple(size // block for size in move.sizes)
                move = replace(move, sizes=sizes, start=move.start // block)
                return replace(tensor, array=Interleaved(array, move))
        case Interleave():
            return replace(tensor, array=Interleaved(array, move))
        case Reshape(old, new):
            if block == 1 or old[-1] == new[-1]:
                return replace(tensor, array=Reshaped(array, (*new[:-1], new[-1] // block)))
        case SkipRows() | AgainstZero():
            return computed(_with_other_rows(cast(tensor, F32).array, move), tensor.dtype)
        case _:
            return computed(Mapped(cast(tensor, F32).array, move), tensor.dtype)
    return moved(as_floats(tensor), move)  # its blocks cannot stay whole


def _with_other_rows(floats: LazyArray, move: SkipRows | AgainstZero) -> LazyArray:
    rows, width = floats.shape
    count = move.count if isinstance(move, SkipRows) else 1
    zeros = Constant.of(np.zeros((count, width), np.float32))
    if isinstance(move, AgainstZero):
        return _Difference(floats) if move.undone else Concatenated((floats, zeros), 0)
    return Concatenated((zeros, floats), 0) if move.undone else Rows(floats, range(count, rows), 0)


@dataclass(frozen=True)
class _Difference(Derived):
    """The first of two rows less the second."""

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.inner.shape[1]

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = np.subtract(*self.inner.read((slice(0, 2), box[1]), reader))


def from_gguf(source: Source, *, has_tower: bool = False) -> Source:
    """Return a model from GGUF as a folder has it. Files that came from `--config` are kept."""
    binding, tell = source.binding, source.notices.tell
    spec = binding.spec
    stacked = has_tower and spec.family.loads_only_stacked  # without it, the family is another
    arranged = translated(source, hugging_face_naming(spec.family, stacked=stacked))
    files = {CONFIG: config_for_gguf(spec, source.metadata, source.path, has_tower=has_tower)}
    if spec.family.causal:
        files["generation_config.json"] = generation_config_for_gguf(source.metadata, source.path)
    assets = {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
    if not has_vocabulary(source.assets):
        if has_gguf_tokenizer(source.metadata):
            tokenizer, notices = tokenizer_assets(without_rerank_key(source.metadata), source.path)
            assets |= tokenizer
            tell(*notices)
        else:
            tell("the file has no tokenizer, so the folder has none")
    if "text_config" in files[CONFIG]:
        tell("transformers will report that the folder has no tower, which text does not need")
    assets |= sentence_files(spec, source.metadata, source.tensors, source.floats)
    if Role.POOLER in spec.family.roles and not binding.name(Role.POOLER):
        tell("the file has no pooler, so do not use transformers' pooler_output")

    assets |= {name: content for name, content in source.assets.items() if name != TYPES_ASSET}
    if left_out := [name for name in binding.left_out if name not in SENTENCE_TENSORS]:
        part = "its image encoder" if spec.family.multimodal_types else "another head"
        tell(f"left out {part}: {listed(left_out, A_FEW)}")
    result = replace(arranged, assets=assets, metadata={})
    if CONFIG in source.assets:
        result = replace(result, bound=replace(result, bound=None).binding)
    return result


def text_model(source: Source) -> Source:
    family = stated_family(source.assets)
    if family is None or has_gguf_names(source.tensors, source.metadata):
        return source
    parts = {name: other_part(name, family) for name in source.tensors}
    counts = Counter(filter(None, parts.values()))
    return replace(
        source,
        tensors={name: tensor for name, tensor in source.tensors.items() if not parts[name]},
        left_out=source.left_out + [with_count(part, count) for part, count in counts.items()],
    )


def apply_gguf_scales(source: Source) -> Source:
    """FP8 and NVFP4 files have a `.scale` beside each matrix, or one for each of its experts."""
    if not has_gguf_names(source.tensors, source.metadata):
        return source
    tensors, count = dict(source.tensors), 0
    for name, weight in source.tensors.items():
        module = name.removesuffix(".weight")
        is_weight = source.naming and source.naming.locate(f"{module}.scale")  # as in Gemma 4
        scale = None if module == name or is_weight else tensors.get(f"{module}.scale")
        if scale and scale.shape in ((1,), weight.shape[:-2]):
            scaled = _Scaled(cast(weight, F32).array, cast(scale, F32).array)
            tensors[name], count = computed(scaled, BF16), count + 1
            del tensors[f"{module}.scale"]
            tensors.pop(f"{module}.input_scale", None)  # for engines that quantise activations
    if count:
        source.notices.tell(f"applied the scales of {counted(count, 'weight')}")
    return replace(source, tensors=tensors)


@dataclass(frozen=True)
class _Scaled(Derived):
    scales: LazyArray  # (1,) or (experts,)

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.scales.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        wanted = box[0] if self.scales.shape[0] > 1 else slice(0, 1)
        out *= self.scales.read((wanted,), reader).reshape(-1, *[1] * (out.ndim - 1))


def stack_gguf_experts(source: Source) -> Source:
    """llama.cpp no longer loads experts that are stored apart."""
    if not has_gguf_names(source.tensors, source.metadata):
        return source
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    tensors = {}
    for name, tensor in source.tensors.items():
        if expert := _ONE_EXPERT.fullmatch(name):
            name = f"{expert[1]}_exps.weight"
            stacks[name][int(expert[2])] = tensor
        tensors[name] = tensor
    for name, found in stacks.items():
        experts = [found[number] for number in range(len(found)) if number in found]
        if len(experts) < len(found) or len({expert.shape for expert in experts}) > 1:
            raise FormatError(f"{source.path}: the experts of '{name}' are not all there or alike")
        if len({expert.dtype for expert in experts}) > 1:
            experts = [cast(expert, F32) for expert in experts]
        arrays = tuple(expert.array for expert in experts)
        tensors[name] = replace(experts[0], array=Stacked(arrays[0], arrays))
    return replace(source, tensors=tensors)
