"""Reading NumPy's .npz: a zip archive of .npy files."""

from ...source import Source
from ..archive import Archive
from ..marian.npz_config import with_marian_config
from ..unread import note_unread
from . import npy

_SUFFIX = ".npy"


def holds_arrays(archive: Archive) -> bool:
    return any(member.endswith(_SUFFIX) for member in archive.members)


def read(archive: Archive) -> Source:
    source = Source(archive.file.path, "npz", [archive.file], {})
    for member in archive.members:
        if member.endswith(_SUFFIX):
            name, region = member.removesuffix(_SUFFIX), archive.region(member)
            source.tensors[name] = npy.tensor_in(region, name, archive.head(region, npy.HEAD_BYTES))
        else:
            archive.region(member)  # an array whose name is damaged must not pass for a note
            source.left_out.append(member)
    note_unread(source, archive.file, archive.unread())
    return with_marian_config(source, archive)
