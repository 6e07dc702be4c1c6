"""Reading NumPy's .npz: a zip archive of .npy files."""

from ..marian_format import CONFIG
from ..source import Source
from . import npy
from .archive import Archive
from .bad_input import note_unread
from .marian import MAX_CONFIG_BYTES, check_config, config_text
from .npy import HEAD_BYTES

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


def with_marian_config(source: Source, archive: Archive) -> Source:
    """Make the settings an asset, as they are when they come from a .bin."""
    if config := source.tensors.pop(CONFIG, None):
        check_config(archive.file, config)
        member = archive.read(f"{CONFIG}.npy", HEAD_BYTES + MAX_CONFIG_BYTES)
        source.assets[CONFIG] = config_text(member[len(member) - config.nbytes :])
        source.format = "Marian (npz)"
    return source
