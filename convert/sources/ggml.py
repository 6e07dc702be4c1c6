"""Reading llama.cpp's formats from before GGUF: ggml, ggmf and ggjt, whole or in parts."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...format.dtypes import F32, Array, DType
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.gguf import MAX_TENSORS, Cursor, as_json_numbers, tensor_type
from ...format.inputs import InputFile
from ...format.pieces import Box
from ...format.specs import round_up
from ...models.values import parse_json_object
from ..arrays.lazy import Concatenated, Derived, LazyArray, element_dtype
from ..arrays.reader import Reader
from ..arrays.strided import strided
from ..source import Source
from ..tensors import Tensor
from .folders.assets import Folder, drop_asset, embed

_KINDS = {b"lmgg": "ggml", b"fmgg": "ggmf", b"tjgg": "ggjt"}
_VERSIONS = {"ggmf": (1,), "ggjt": (1, 2, 3)}
_SETTINGS = ("n_vocab", "n_embd", "n_mult", "n_head", "n_layer", "n_rot", "ftype")
_GGJT_ALIGNMENT = 32
_LAST_FTYPE = 18  # q6_K
_LAST_TYPE = {1: 8, 2: 8, 3: 14}  # by generation: q8_0, then q6_K
_MAX_PARTS = 64  # LLaMA 65B has 8
_SAMPLE_BLOCKS = 1 << 12
_EMBEDDING = "tok_embeddings.weight"
_SPLIT_BY_COLUMNS = re.compile(
    r"tok_embeddings\.weight|.*\.(attention\.wo|feed_forward\.w2)\.weight"
)
_LATER_PART = re.compile(r"(.+)\.([1-9][0-9]?)", re.DOTALL)
_TENSORS_A_LAYER, _TENSORS_OUTSIDE_LAYERS = 9, 3

_BLOCK = 32
_NIBBLE_BYTES = _BLOCK // 2
_WIDE_BLOCKS = {
    "q4_0": np.dtype([("scale", "<f4"), ("quants", "u1", _NIBBLE_BYTES)]),
    "q4_1": np.dtype([("scale", "<f4"), ("least", "<f4"), ("quants", "u1", _NIBBLE_BYTES)]),
    "q8_0": np.dtype([("scale", "<f4"), ("quants", "i1", _BLOCK)]),
}
_Q4_0_ZERO = 8
# Far wider than any model's scales, yet under a quarter of all f32 bit patterns.
_PLAUSIBLE_SCALES = (1e-12, 1e4)


class _Stored(NamedTuple):
    dtype: DType
    array: LazyArray  # of the file's own blocks


@dataclass(frozen=True)
class _Part:
    file: InputFile
    kind: str
    generation: int  # of the block encodings
    metadata: dict[str, Any]
    tensors: dict[str, _Stored]

    @property
    def description(self) -> object:
        """What all parts of a model have in common."""
        specs = {name: (dtype, array.shape) for name, (dtype, array) in self.tensors.items()}
        return self.kind, self.generation, self.metadata, specs


def recognises(file: InputFile, head: bytes) -> bool:
    return head[:4] in _KINDS


def read(file: InputFile) -> Source:
    parts = _all_parts(_read_part(file))
    first = parts[0]
    if first.kind == "ggml":
        _check_block_order(first)
    source = Source(
        file.path,
        f"ggjt {first.generation}" if first.kind == "ggjt" else first.kind,
        [part.file for part in parts],
        {name: _merged(name, parts) for name in first.tensors},
        metadata=first.metadata,
    )
    _embed_neighbours(source, first)
    if any(source.tensors[name].dtype != dtype for name, (dtype, _) in first.tensors.items()):
        source.notices.warn(
            f"{file.path} has blocks with f32 scales, which are read exactly, as f32; "
            "without --dtype the output is several times as large"
        )
    # Tensors run to the end of the file, so nothing else shows that it ends too soon.
    expected = _TENSORS_OUTSIDE_LAYERS + _TENSORS_A_LAYER * first.metadata["ggml.n_layer"]
    if len(source.tensors) < expected:
        source.lacks.append(
            f"{file.path} is truncated: it has {len(source.tensors)} of the {expected} tensors "
            f"that its header implies; {FETCH_AGAIN}"
        )
    return source


def _read_part(file: InputFile) -> _Part:
    with file.path.open("rb") as stream:
        cursor = Cursor(file, stream)
        kind = _KINDS.get(cursor.take(4))
        if kind is None:
            raise cursor.damaged("it is not a ggml, ggmf or ggjt file")
        generation = 1 if kind == "ggml" else cursor.integer()
        if generation not in _VERSIONS.get(kind, (1,)):
            raise cursor.damaged(f"there is no version {generation} of {kind} for LLaMA")
        metadata = _read_settings(cursor)
        metadata |= _read_vocabulary(cursor, metadata["ggml.n_vocab"], scored=kind != "ggml")
        alignment = _GGJT_ALIGNMENT if kind == "ggjt" else 1
        return _Part(file, kind, generation, metadata, _read_tensors(cursor, generation, alignment))


def _not_llama(file: InputFile, sign: str) -> FormatError:
    return file.error(
        f"{sign}: it is damaged, or not LLaMA (whisper.cpp and others use the same magic with "
        "other headers); start from the model's original checkpoint"
    )


def _read_settings(cursor: Cursor) -> dict[str, Any]:
    settings = dict(zip(_SETTINGS, cursor.numbers("I", len(_SETTINGS)), strict=True))
    if not 0 < settings["n_head"] <= settings["n_embd"] or settings["ftype"] > _LAST_FTYPE:
        raise _not_llama(cursor.file, "its hyperparameters are impossible")
    return {f"ggml.{name}": value for name, value in settings.items()}


def _read_vocabulary(cursor: Cursor, count: int, *, scored: bool) -> dict[str, Any]:
    cursor.expect(count, 4)
    if not scored:
        return {"ggml.tokens": cursor.strings("I", count)}
    tokens: list[str] = []
    scores: list[float] = []
    for _ in range(count):
        tokens += cursor.strings("I", 1)
        scores += cursor.numbers("f", 1)
    return {"ggml.tokens": tokens, "ggml.scores": as_json_numbers(tuple(scores))}


def _read_tensors(cursor: Cursor, generation: int, alignment: int) -> dict[str, _Stored]:
    file = cursor.file
    tensors: dict[str, _Stored] = {}
    while cursor.position < file.size:
        rank, name_size, code = cursor.numbers("I", 3)
        if rank not in (1, 2):
            raise _not_llama(file, f"the tensor at byte {cursor.position} has {rank} axes")
        shape = cursor.shape("I", rank)
        name = cursor.tensor_name(name_size)
        if code > _LAST_TYPE[generation] or 0 in shape:
            raise _not_llama(file, f"tensor '{name}' has type {code} and shape {shape}")
        if name in tensors:
            raise cursor.damaged(f"tensor '{name}' appears twice")
        if len(tensors) == MAX_TENSORS:
            raise cursor.damaged(f"it is over the limit of {MAX_TENSORS} tensors")
        dtype = tensor_type(code, name, file)
        element, blocks = _stored_element(dtype, generation), cursor.in_blocks(name, dtype, shape)
        start = round_up(cursor.position, alignment)
        region = file.region(start, math.prod(blocks) * element.itemsize)
        tensors[name] = _Stored(dtype, strided(name, region, element, blocks))
        cursor.skip_to(start + region.size)
    if not tensors:
        raise cursor.damaged("it ends before its first tensor")
    return tensors


def _all_parts(given: _Part) -> list[_Part]:
    """Parts are X, X.1, X.2 and so on, and each has an equal share of the embedding's width."""
    file, width = given.file, given.metadata["ggml.n_embd"]
    if _EMBEDDING not in given.tensors:
        return [given]
    dtype, array = given.tensors[_EMBEDDING]
    count, rest = divmod(width, array.shape[-1] * dtype.block_elements)
    if rest or count > _MAX_PARTS:
        raise _not_llama(file, f"'{_EMBEDDING}' does not fit a width of {width}")
    if count == 1:
        return [given]
    later = _LATER_PART.fullmatch(file.path.name)
    base = later[1] if later and int(later[2]) < count else file.path.name
    paths = [file.path.with_name(f"{base}.{n}" if n else base) for n in range(count)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise file.error(
            f"it is one of {count} parts and {missing[0]} is missing; put them all in one folder"
        )
    parts = [given if path == file.path else _read_part(InputFile.at(path)) for path in paths]
    for part in parts:
        if part.description != given.description or _repeated(part) != _repeated(given):
            raise part.file.error(
                f"it is not a part of the same model as {file.path.name}; {FETCH_AGAIN}"
            )
    return parts


def _repeated(part: _Part) -> bytes:
    """Sample a norm. Every part has a copy, so it tells models of one shape apart."""
    vector = next((array for _, array in part.tensors.values() if len(array.shape) == 1), None)
    if vector is None:
        return b""
    with Reader() as reader:
        return vector.read_flat(0, min(vector.shape[0], _SAMPLE_BLOCKS), reader).tobytes()


def _merged(name: str, parts: list[_Part]) -> Tensor:
    dtype, array = parts[0].tensors[name]
    if len(parts) > 1 and len(array.shape) == 2:
        axis = 1 if _SPLIT_BY_COLUMNS.fullmatch(name) else 0
        array = Concatenated(tuple(part.tensors[name].array for part in parts), axis)
    return _in_current_type(dtype, array, parts[0].generation)


def _check_block_order(part: _Part) -> None:
    """Unversioned files have q4 in two arrangements, and only the data tells which."""
    verdict: bool | None = True
    with Reader() as reader:
        for dtype, array in part.tensors.values():
            if dtype.name not in ("q4_0", "q4_1"):
                continue
            verdict, row = None, array.shape[-1]
            if row <= _SAMPLE_BLOCKS:
                stop = min(math.prod(array.shape), _SAMPLE_BLOCKS // row * row)
                rows = array.read_flat(0, stop, reader).reshape(-1, row)
                verdict = _has_scales_in_blocks(dtype, rows)
            if verdict is not None:
                break
    if not verdict:
        raise part.file.error(
            "its q4 tensors may have the withdrawn row layout of early March 2023, which the "
            "header does not record; start from the f16 file or the original checkpoint"
        )


def _embed_neighbours(source: Source, first: _Part) -> None:
    """Embed Meta's params.json and tokenizer from the same folder, for what the header lacks."""
    folder = Folder(first.file.path)
    wanted = ["params.json"]
    if first.kind == "ggml":  # later kinds have the tokens' scores
        wanted.append("tokenizer.model")
    embed(source, [(name, folder.file(name)) for name in wanted if (folder.path / name).is_file()])
    params = parse_json_object(source.assets.get("params.json", b"{}"), folder.path, "params.json")
    described = first.metadata["ggml.n_embd"], first.metadata["ggml.n_layer"]
    if (params.get("dim"), params.get("n_layers")) != described:
        drop_asset(source, folder.path / "params.json")  # another model's


def _stored_element(dtype: DType, generation: int) -> np.dtype[Any]:
    if generation < 3 and dtype.name in _WIDE_BLOCKS:
        return np.dtype(f"V{_WIDE_BLOCKS[dtype.name].itemsize}")
    return element_dtype(dtype)


def _in_current_type(dtype: DType, stored: LazyArray, generation: int) -> Tensor:
    """Return the same values in a type that GGUF has."""
    if generation < 3 and dtype.name in _WIDE_BLOCKS:
        return Tensor(F32, _Widened(stored, dtype.name, paired=generation == 1))
    if generation == 1 and dtype.name in ("q5_0", "q5_1"):
        return Tensor(dtype, _Regrouped(stored))
    return Tensor(dtype, stored)


def _has_scales_in_blocks(dtype: DType, rows: Array) -> bool | None:
    """Whether rows of q4 have a scale in each block, and not all scales at the row's start.

    Nibbles misread as floats have wild exponents. None means that the sample fits both.
    """
    block = _WIDE_BLOCKS[dtype.name]
    words = rows.view("<f4").reshape(*rows.shape, -1)
    scale_words = (block.itemsize - _NIBBLE_BYTES) // words.itemsize
    if not _plausible(words[..., :scale_words]):
        return False
    if rows.shape[1] * scale_words == 1:
        return True  # with one scale a row, the two are the same
    leading = words.reshape(len(rows), -1)[:, : rows.shape[1] * scale_words]
    return None if _plausible(leading) else True


def _plausible(scales: Array) -> bool:
    (least, most), sizes = _PLAUSIBLE_SCALES, np.abs(scales)
    with np.errstate(invalid="ignore"):
        return bool(((sizes == 0) | ((least < sizes) & (sizes < most))).all())


def _nibbles(quants: Array, *, paired: bool) -> Array:
    halves = np.stack([quants & 0xF, quants >> 4], axis=-1 if paired else -2)
    return halves.reshape(*quants.shape[:-1], _BLOCK)


@dataclass(frozen=True)
class _Widened(Derived):
    type_name: str
    paired: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.inner.shape[-1] * _BLOCK)

    @property
    def dtype(self) -> np.dtype[Any]:
        return F32.array_dtype

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        first, skipped = divmod(box[-1].start, _BLOCK)
        stored = self.inner.read((*box[:-1], slice(first, -(-box[-1].stop // _BLOCK))), reader)
        blocks = stored.view(_WIDE_BLOCKS[self.type_name])
        quants = blocks["quants"]
        if self.type_name != "q8_0":
            quants = _nibbles(quants, paired=self.paired)
        values = quants.astype(np.float32)
        if self.type_name == "q4_0":
            values -= _Q4_0_ZERO
        with np.errstate(all="ignore"):  # an infinite scale is carried through
            values *= blocks["scale"][..., None]
            if self.type_name == "q4_1":
                values += blocks["least"][..., None]
        out[...] = values.reshape(*out.shape[:-1], -1)[..., skipped : skipped + out.shape[-1]]


@dataclass(frozen=True)
class _Regrouped(Derived):
    """q5 blocks in GGUF's nibble order. Their fifth bits never moved."""

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        blocks = self.inner.read(box, reader)
        quants = blocks.view(np.uint8).reshape(-1, blocks.itemsize)[:, -_NIBBLE_BYTES:]
        nibbles = _nibbles(quants, paired=True)
        quants[...] = nibbles[:, :_NIBBLE_BYTES] | nibbles[:, _NIBBLE_BYTES:] << 4
        out[...] = blocks
