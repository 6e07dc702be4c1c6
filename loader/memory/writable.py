"""Mapping only some of a file's tensors copy-on-write.

Windows charges such a mapping to its commit limit in full, so a file that is larger than memory
cannot have one over all of it.
"""

import mmap
import os

import numpy as np

from ...format.container import Container, StrPath, plain_view
from ...format.dtypes import Array
from ...format.errors import FormatError
from ...format.header import HEADER_BYTES
from ...format.records import UNSET
from ...native import system
from .file_bytes import FileBytes


def writable_tensors(path: StrPath, container: Container) -> dict[str, Array]:
    """Give the plain tensors, experts excepted, of the file that `container` has open."""
    index = container.index
    is_plain = np.array([spec.dtype.is_plain for spec in index.specs])[index.records["spec"]]
    wanted = is_plain & (index.records["expert_layer"] == UNSET)
    offsets = {name: index.offset(n) for name, n in index.tensors.items() if wanted[n]}
    tensors, fd = {}, system.open_read(path)
    try:
        header = bytearray(HEADER_BYTES)
        system.read_at(fd, header, 0)
        if header != container.bytes[:HEADER_BYTES].tobytes():
            raise FormatError(
                f"{container.label}: the file was replaced while being loaded; load it again"
            )
        for start, stop in FileBytes(container).spans(wanted):
            base = start - start % mmap.ALLOCATIONGRANULARITY
            mapping = system.map_file(fd, stop - base, offset=base, copy_on_write=True)
            pages = np.frombuffer(mapping, np.uint8)
            for name, offset in offsets.items():
                if start <= offset < stop:
                    spec = index.spec(index.tensors[name])
                    tensors[name] = plain_view(spec, pages, offset - base)
    finally:
        os.close(fd)
    return tensors
