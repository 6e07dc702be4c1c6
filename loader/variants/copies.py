"""Opening a GGUF file, through a copy in our format that the cache keeps."""

import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from ... import native
from ...format.atomic import Access, move_into_place, publishing, scratch_folder
from ...format.container import StrPath
from ...format.dtypes import BF16, Array
from ...format.errors import FormatError, printable
from ...format.experts import mark_experts
from ...format.gguf import MAGIC, PART_NAME, Header, Placed, all_parts, read_header
from ...format.index import Entry
from ...format.inputs import InputFile
from ...format.parallel import run_jobs
from ...format.pieces import Digests, FileSink, as_planes, job_sink, write_piece
from ...format.placement import FilePlan
from ...format.specs import TensorSpec
from ...format.validation import check_attachments
from ...native import system
from ..file_bytes import MappedFile
from ..packed import dequantize_blocks
from ..prefetch import check_whole
from .cache import Cache, has_more_readers

_VERSION = 2  # of the copy; raising it retires every one


def starts_with(path: StrPath, magic: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic


@contextmanager
def as_container(path: StrPath) -> Iterator[StrPath]:
    """Yield the path itself or, for a GGUF file, that of its copy."""
    if not starts_with(path, MAGIC):
        yield path
        return
    build = partial(_write_copy, Path(path))
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(cached_conversion(Path(path), build))
        except OSError as error:
            warnings.warn(
                printable(
                    f"the cache cannot keep a converted copy of {path} ({error.strerror}), so each "
                    "run converts it again; set LLAMA_CONVERT_CACHE to another folder"
                ),
                stacklevel=1,
            )
            # Windows cannot delete a file that is still mapped.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            build(copy := Path(scratch, "copy.bin"))
        yield stack.enter_context(named_as(copy, path))


@contextmanager
def named_as(copy: Path, original: StrPath) -> Iterator[Path]:
    """Make errors in the block name what the user gave, and not its copy."""
    try:
        yield copy
    except FormatError as error:
        error.args = (str(error).replace(str(copy), printable(os.fsdecode(original))),)
        raise


@contextmanager
def cached_conversion(source: Path, build: Callable[[Path], object]) -> Iterator[Path]:
    """Yield the cached copy, keyed by each part's path, size and times. Rebuild a damaged one."""
    cache, name = Cache(), PART_NAME.fullmatch(source.name)
    others = (path for path in source.parent.iterdir() if name and path.name.startswith(name[1]))
    parts = (
        sorted({source, *(path for path in others if PART_NAME.fullmatch(path.name))})
        if name
        else [source]
    )
    found = [(os.path.realpath(path), os.stat(path)) for path in parts]
    identity = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]
    digest = xxhash.xxh3_128_hexdigest(ascii((source.name, identity)).encode())
    key = cache.own_key(f"{digest}-converted-v{_VERSION}")
    access = Access.of(source).for_copy()
    for path in parts:
        access = access.as_private_as(path, cache.folder)

    def attempt() -> MappedFile | None:
        with suppress(OSError, FormatError), ExitStack() as opened:
            file = MappedFile(cache.path(key), "mmap", writable=False)
            opened.callback(file.close)
            system.try_lock(file.fd, shared=True)
            if has_more_readers(file, access):
                access.apply(file.fd)
            check_whole(file, if_cold=True)
            check_attachments(file.container)
            opened.pop_all()
            return file
        return None

    def write(path: str) -> None:
        with scratch_folder(Path(path), private=True) as folder:
            build(folder / "copy.bin")
            move_into_place(folder / "copy.bin", Path(path), access=access, record_in=cache.folder)

    size = sum(status.st_size for _, status in found)
    with closing(attempt() or cache.add(key, size, write, attempt)):
        cache.note_use(key)
        yield Path(cache.path(key))


def _write_copy(source: Path, path: Path) -> None:
    """Write the tensors in this CPU's layout. A matrix that has a `.scale` becomes bf16."""
    parts, layout = all_parts(read_header(InputFile.at(source))), native.native_layout()
    if parts[0].big_endian:
        raise FormatError(f"{source}: it is big-endian; convert it with `llama-convert IN OUT`")
    stored = {placed.name: (part, placed) for part in parts for placed in part.tensors}
    entries, scales = [], {}
    for name, (_, placed) in stored.items():
        module, _, leaf = name.rpartition(".")
        if leaf.endswith("scale") and f"{module}.weight" in stored:
            continue
        dtype, shape = placed.dtype, placed.shape
        if leaf == "weight" and (scale := stored.get(f"{module}.scale")):
            dtype, scales[name] = BF16, _floats(*scale, 0, math.prod(scale[1].shape))
        entries.append(Entry(name, TensorSpec(dtype, shape).in_layout(layout)))
    plan = FilePlan(str(source), mark_experts(entries), layout=layout, metadata=parts[0].metadata)

    def copy(job: tuple[Entry, int]) -> list[Digests]:
        (entry, offset), digests = job, []
        spec, (part, placed) = entry.spec, stored[entry.name]
        width = placed.blocks[-1] if spec.dtype.in_planes else 1  # blocks or elements of a unit
        slab_units = spec.outputs if spec.dtype.in_planes else spec.units
        with job_sink(output.fd) as sink:
            for piece in spec.pieces():
                start = (piece.slab * slab_units + piece.first) * width
                count = min(piece.units, slab_units - piece.first) * width
                if entry.name in scales:
                    factor = scales[entry.name].take(piece.slab, mode="clip")
                    units = (_floats(part, placed, start, count) * factor).astype(BF16.array_dtype)
                else:
                    units = _blocks(part, placed, start, count)
                planes = as_planes(spec, piece, units.reshape(-1, width))
                digests.append(write_piece(sink, spec, offset, piece, planes))
        return digests

    with publishing(path, plan.size) as output:
        run_jobs(copy, plan.owners(), plan.note)
        for part in parts:
            part.file.check_unchanged()
        plan.finish(FileSink(output.fd))


def _blocks(part: Header, placed: Placed, start: int, count: int) -> Array:
    size = placed.dtype.block_bytes
    offset = part.data_start + placed.offset + start * size
    blocks = np.fromfile(part.file.path, f"V{size}", count, offset=offset)
    if len(blocks) < count:
        raise part.file.changed()
    return blocks


def _floats(part: Header, placed: Placed, start: int, count: int) -> Array:
    """Return `count` values from `start` on. Both are at the edges of blocks."""
    dtype = placed.dtype
    blocks = _blocks(part, placed, start // dtype.block_elements, count // dtype.block_elements)
    if dtype.is_plain:
        return blocks.view(dtype.array_dtype).astype(np.float32)
    return dequantize_blocks(dtype, blocks.view(np.uint8))
