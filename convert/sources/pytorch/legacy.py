"""Reading what torch.save wrote before 1.6: five pickles, then each storage after its length."""

import re
from typing import BinaryIO

from ....format.errors import FETCH_AGAIN, UPGRADE
from ....format.inputs import InputFile, Region, gaps
from ...source import Source
from ..bad_input import check_one_save, note_unread
from . import unpickling
from .tensors import Rebuilder, storage_id
from .zip_checkpoint import source_of

_MAGIC = 0x1950A86A20F9469CFC6C
# The number's pickle: binary from protocol 2, in a frame from 4, and text before.
_START = re.compile(
    rb"\x80[\2-\5](\x95.{8})?\x8a\n%s|L%dL" % (re.escape(_MAGIC.to_bytes(10, "little")), _MAGIC),
    re.DOTALL,
)
_VERSION = 1001
_COUNT_BYTES = 8


def recognises(file: InputFile, head: bytes) -> bool:
    return bool(_START.match(head))


def read(file: InputFile, key: str | None = None) -> Source:
    with file.path.open("rb") as stream:
        # The third says what byte order the saving machine had, but the data is always little.
        _, version, _, loaded, keys = (
            unpickling.load(stream, file, file.size - stream.tell()) for _ in range(5)
        )
        if version.value != _VERSION:
            raise file.error(f"an unknown version of PyTorch's legacy format; {UPGRADE}")
        storages = _locate(file, stream, loaded, keys.value)
        end = max(
            (region.offset + region.size for region in storages.values()), default=stream.tell()
        )
    unread = gaps([range(end)], file.size)
    check_one_save(file, unread)
    rebuilder = Rebuilder(file, storages.get, big_endian=False)
    source = source_of(file, "PyTorch legacy", loaded, rebuilder, key)
    note_unread(source, file, unread)
    return source


def _locate(
    file: InputFile, stream: BinaryIO, loaded: unpickling.Loaded, keys: object
) -> dict[str, Region]:
    ids = {found.key: found for found in map(storage_id, loaded.references) if found}
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in ids for k in keys):
        raise file.error(f"its list of storages is damaged; {FETCH_AGAIN}")
    regions, end = {}, stream.tell()
    for key in keys:
        storage = ids[key]
        if not storage.dtype:
            raise file.error(f"it has the unsupported storage type {storage.kind}; {UPGRADE}")
        size = storage.count * storage.dtype.block_bytes
        regions[key] = Region(file, end + _COUNT_BYTES, size)
        end += _COUNT_BYTES + size
    if end > file.size:
        raise file.truncated(end)
    for key, region in regions.items():
        stream.seek(region.offset - _COUNT_BYTES)
        if int.from_bytes(stream.read(_COUNT_BYTES), "little") != ids[key].count:
            raise file.error(f"storage {key:.80} is not as long as its tensors say; {FETCH_AGAIN}")
    return regions
