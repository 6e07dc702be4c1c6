"""What an input may demand, set well above what real models need."""

from typing import Any, TypeGuard

from ...format.errors import FormatError
from ...format.gguf import TYPES_ASSET
from ...format.index import MAX_NAME_BYTES
from ...format.inputs import LIFT, InputFile, allowed
from ...format.specs import MAX_RANK, TensorSpec
from ..source import Source

MAX_HEADER_BYTES = 100_000_000  # of safetensors, as in its own library; also of a shard index
MAX_PICKLE_BYTES = 256 << 20
MAX_TENSORS = 1 << 20
MAX_NESTING = 64
MAX_JSON_VALUES = 1 << 22  # a safetensors header has about 12 for each tensor
MAX_ASSET_BYTES = 256 << 20  # all of a model's together
# Compression and expanded views make more bytes than an input holds.
_FREE_BYTES = 2 << 30
_FREE_PICKLE_BYTES = 1 << 20
_MAX_EXPANSION = 64
_MAX_NAMES_A_BYTE = 16  # further room for tied tensors, which some outputs store once a name


def are_sizes(values: Any, count: int | None = None) -> TypeGuard[tuple[int, ...]]:
    """Whether a value from a file is `count` lengths or offsets, or else a possible shape."""
    return (
        isinstance(values, list | tuple)
        and (len(values) <= MAX_RANK if count is None else len(values) == count)
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def checked_shape(file: InputFile, name: str, shape: Any) -> tuple[int, ...]:
    if not are_sizes(shape):
        raise file.error(
            f"tensor '{name}' has an impossible shape, or more axes than the limit of {MAX_RANK}"
        )
    return tuple(shape)


def pickle_limit(file: InputFile) -> int:
    """Return the bytes that this file's pickle may take in memory."""
    return allowed(min(MAX_PICKLE_BYTES, _FREE_PICKLE_BYTES + _MAX_EXPANSION * file.size))


def read_whole(file: InputFile, limit: int) -> bytes:
    if file.size > allowed(limit):
        raise file.error(f"its {file.size} bytes are over the limit of {limit}; {LIFT}")
    return file.path.read_bytes()


def check_json_size(content: bytes, where: object) -> None:
    """Count keys and values by their punctuation: once parsed, each takes about 80 bytes."""
    limit = allowed(MAX_JSON_VALUES)
    if len(content) > limit and sum(map(content.count, b",:[{")) > limit:
        raise FormatError(f"{where}: its JSON is over the limit of {limit} values; {LIFT}")


def check_source(source: Source) -> None:
    """Refuse a source that is empty or past the limits, whatever its format."""
    if problem := _tensor_problem(source) or _size_problem(source):
        raise FormatError(f"{source.path}: {problem}")


def _tensor_problem(source: Source) -> str | None:
    if not source.tensors and not _is_vocabulary(source):
        return "it holds no tensors; give the file that has the model's weights"
    if len(source.tensors) > allowed(MAX_TENSORS):
        return f"its {len(source.tensors)} tensors are over the limit of {MAX_TENSORS}; {LIFT}"
    sound = set()
    for name, tensor in source.tensors.items():
        try:
            if len(name.encode()) > MAX_NAME_BYTES:
                return f"tensor name '{name:.60}…' is over the limit of {MAX_NAME_BYTES} bytes"
        except UnicodeError:
            return f"tensor name '{name:.200}' is not valid Unicode; rename it"
        if (spec := (tensor.dtype.name, tensor.shape)) not in sound:
            if defect := TensorSpec(tensor.dtype, tensor.shape).defect():
                return f"tensor '{name}': {defect}"
            sound.add(spec)
    return None


def _is_vocabulary(source: Source) -> bool:
    """GGUF may hold only metadata, as may our copy of such a file."""
    return TYPES_ASSET in source.assets


def _size_problem(source: Source) -> str | None:
    assets = sum(map(len, source.assets.values()))
    if assets > allowed(MAX_ASSET_BYTES):
        return f"its {assets} bytes of assets are over the limit of {MAX_ASSET_BYTES}; {LIFT}"
    stored = sum(file.size for file in source.files)
    limit = allowed(_FREE_BYTES + _MAX_EXPANSION * stored)
    tensors = source.tensors.values()
    size = named = sum(tensor.nbytes for tensor in tensors)
    if named > limit:
        size = max(sum(tensor.nbytes for tensor in set(tensors)), named // _MAX_NAMES_A_BYTE)
    compressed = {r for tensor in tensors for r in tensor.array.regions() if r.compressed}
    size = max(size, sum(region.size for region in compressed))
    if size > limit:
        return f"its {stored} bytes expand to {size}, over the limit of {limit}; {LIFT}"
    return None
