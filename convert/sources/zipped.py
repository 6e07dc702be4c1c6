"""Telling apart the formats that are zip archives."""

from ...format.errors import listed
from ...format.inputs import InputFile
from ..source import Source
from . import npy
from .archive import SIGNATURE, Archive
from .bad_input import check_one_save
from .keys import within_key
from .pytorch import zip_checkpoint as pytorch

_EMPTY_ARCHIVE = b"PK\5\6"


def recognises(file: InputFile, head: bytes) -> bool:
    return head.startswith((SIGNATURE, _EMPTY_ARCHIVE))


def read(file: InputFile, key: str | None = None) -> Source:
    with Archive(file) as archive:
        check_one_save(file, archive.unread())  # before any fault of the last save is reported
        if pytorch.holds_checkpoint(archive):
            return pytorch.read_zip(archive, key)
        if npy.holds_arrays(archive) or not archive.members:
            return within_key(npy.read_npz(archive), key)
    raise file.error(
        f"a zip archive of {listed(archive.members)}, neither a PyTorch checkpoint nor an npz; "
        "unzip it and give the model inside"
    )
