"""Marian's .npz files, which are ordinary ones but for an array that holds the settings."""

from ...marian.layout import CONFIG
from ...source import Source
from ..archive import Archive
from ..numpy.npy import HEAD_BYTES
from .reader import MAX_CONFIG_BYTES, check_config, config_text


def with_marian_config(source: Source, archive: Archive) -> Source:
    """Make the settings an asset, as they are when they come from a .bin."""
    if config := source.tensors.pop(CONFIG, None):
        check_config(archive.file, config)
        member = archive.read(f"{CONFIG}.npy", HEAD_BYTES + MAX_CONFIG_BYTES)
        source.assets[CONFIG] = config_text(member[len(member) - config.nbytes :])
        source.format = "Marian (npz)"
    return source
