"""Every call to the operating system, behind one interface.

Files are integer descriptors. No call depends on a file's position and all release the GIL, so
threads can share a descriptor. Each system's module supplies:

open_read          `uncached` bypasses the page cache, or raises OSError where that is refused;
                   such reads need their address, offset and size aligned to 4096
open_reader        a descriptor on which one more thread can read without waiting for the others:
                   the same one, except where the system serialises its reads
open_write         read-write; `create` is exclusive, and `mode` is then narrowed by the umask
set_mode, set_owner
has_access_list    whether a file's group bits are only the mask of a POSIX access list
identity           a file's device, inode and size, and the times in nanoseconds at which its
                   content, and anything at all about it, last changed
long_path          the same path, in a form that no limit on its length applies to
free_space         the bytes that a folder's volume can take, or None if unknown
preallocate        reserve the blocks where the filesystem can, and set the length
start_writeback    a hint to start writing a range to the disk
flush, flush_folder, replace
try_lock           an advisory lock, held until the descriptor closes: whether it was had, or None
                   where there are no locks. Unless `shared`, it needs a writable descriptor
is_locked          whether another descriptor holds such a lock; a read-only one can tell
count_extents      the separate regions of the disk that hold a file, or None if unknown
map_file           `offset` is a multiple of mmap.ALLOCATIONGRANULARITY
CHARGES_COPY_ON_WRITE  whether such a mapping counts in full against a limit on memory
allocate           private, zeroed, page-aligned memory
prefer_huge_pages  a hint, to give before the first touch
populate           a hint to read mapped pages in; it blocks where the system has such a call
POPULATE_COPIES    whether `populate` would make private copies of a copy-on-write mapping's pages
is_cached          whether a byte of a file is in the page cache, or None if unknown
is_rotational      whether a file is known to lie on a spinning disk
available_memory   the bytes this process could fill without swapping
cpu_quota          the cores' worth of time that its container may use, rounded up, or None
lock_memory        keep pages resident until they are unmapped
"""

import os
import sys

from .. import _core
from .buffers import Buffer, address_of, byte_view

if sys.platform == "linux":
    from . import linux as _system
elif sys.platform == "darwin":
    from . import macos as _system
elif sys.platform == "win32":
    import msvcrt

    from . import windows as _system
else:
    from . import posix as _system

__all__ = ["Buffer", "address_of", "byte_view"]

open_read = _system.open_read
open_reader = _system.open_reader
open_write = _system.open_write
set_mode = _system.set_mode
set_owner = _system.set_owner
has_access_list = _system.has_access_list
identity = _system.identity
long_path = _system.long_path
free_space = _system.free_space
preallocate = _system.preallocate
start_writeback = _system.start_writeback
flush = _system.flush
flush_folder = _system.flush_folder
replace = _system.replace
try_lock = _system.try_lock
is_locked = _system.is_locked
count_extents = _system.count_extents
map_file = _system.map_file
CHARGES_COPY_ON_WRITE = _system.CHARGES_COPY_ON_WRITE
allocate = _system.allocate
prefer_huge_pages = _system.prefer_huge_pages
populate = _system.populate
POPULATE_COPIES = _system.POPULATE_COPIES
is_cached = _system.is_cached
is_rotational = _system.is_rotational
available_memory = _system.available_memory
cpu_quota = _system.cpu_quota
lock_memory = _system.lock_memory

_MAX_TRANSFER = 1 << 30  # every system takes this much in one call


def read_at(fd: int, buffer: Buffer, offset: int) -> int:
    """Fill `buffer` and return the bytes read, which are fewer only at the end of the file."""
    view, done = byte_view(buffer), 0
    while done < len(view):
        count = _system.read_some(fd, view[done : done + _MAX_TRANSFER], offset + done)
        done += count
        # Asking again at the end would be an unaligned read, which uncached files refuse.
        if not count or (done < len(view) and offset + done >= os.fstat(fd).st_size):
            break
    return done


def write_at(fd: int, buffer: Buffer, offset: int) -> None:
    view, done = byte_view(buffer), 0
    while done < len(view):
        done += _system.write_some(fd, view[done : done + _MAX_TRANSFER], offset + done)


def read_runs(fd: int, buffer: Buffer, offset: int, run: int, stride: int) -> int:
    """Fill `buffer` with runs of `run` bytes that start `stride` apart; return the bytes read."""
    if sys.platform == "win32":
        fd = msvcrt.get_osfhandle(fd)
    return _core.read_runs(fd, byte_view(buffer), offset, run, stride)
