"""The work folder: finished blocks, by tensor and type, and how far each pass has got.

Under `--work-dir`, each model, text and engine has a subfolder that is named by their digest, so
work is never mixed. A file gets its name only when it is whole, and ends in a checksum.
"""

import errno
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from ...format.atomic import PUBLIC, kept_from_children
from ...format.dtypes import Array
from ...format.inputs import InputFile
from ...format.pieces import Sink
from ...native import system
from ..arrays.reader import Reader
from ..arrays.strided import strided
from ..running.pipeline import Pipeline
from ..running.tasks import Task
from ..source import Source
from ..tensors import Tensor
from ..version import VERSION

_PREFIX, _UNFINISHED = "calibration-", ".unfinished"
_CHECKSUM_BYTES, _READ_BYTES = 8, 1 << 20


@dataclass(frozen=True)
class _Hash(Task):
    def run(self, step: range, reader: Reader, sink: Sink) -> bytes:
        values = self.array.read_flat(step.start, step.stop, reader)
        return xxhash.xxh3_128_digest(values.view(np.uint8).data)


def digest_of(parts: Iterable[object]) -> str:
    """Digest strings, numbers and bytes, and tuples and lists of them."""
    digest = xxhash.xxh3_128()
    for part in parts:
        content = part if isinstance(part, bytes) else ascii(part).encode()
        digest.update(xxhash.xxh3_128_digest(content))
    return digest.hexdigest()


def _contents(source: Source, pipeline: Pipeline) -> list[object]:
    """Go by the weights and not by dates, so that a model which was fetched again still counts."""
    found: list[object] = [sorted(source.metadata.items()), source.assets.get("config.json")]
    found += [(n, t.dtype.name, t.model_shape, t.multiplier) for n, t in source.tensors.items()]
    tasks = [_Hash(name, tensor.array) for name, tensor in source.tensors.items()]
    pipeline.run("reading", tasks, lambda _, digest: found.append(digest))
    return found


class Work:
    """Unless it `is_kept`, it is a scratch folder, and only blocks are written to it."""

    def __init__(self, folder: Path, *, is_kept: bool) -> None:
        self.folder, self.is_kept = folder, is_kept
        self._sound: set[str] = set()

    @classmethod
    def open(
        cls,
        work_dir: Path,
        source: Source,
        pipeline: Pipeline,
        settings: Sequence[object],
        stack: ExitStack,
    ) -> "Work":
        """Lock the subfolder for this source and these settings, until `stack` closes."""
        if work_dir.exists() and not work_dir.is_dir():
            problem = "--work-dir must be a folder; choose another name"
            raise NotADirectoryError(errno.ENOTDIR, problem, str(work_dir))
        work_dir.mkdir(parents=True, exist_ok=True)
        name = _PREFIX + digest_of([VERSION, *settings, *_contents(source, pipeline)])
        folder = work_dir.absolute() / name
        # A cluster's workers may be another user's.
        is_private = pipeline.is_local or pipeline.readers(work_dir) != PUBLIC
        folder.mkdir(0o700 if is_private else 0o777, exist_ok=True)
        (lock := folder / "lock").touch()
        fd = system.open_write(lock, create=False)
        stack.enter_context(kept_from_children(fd))
        if system.try_lock(fd) is False:
            problem = "another run is doing the same work there; wait for it, or use another folder"
            raise OSError(errno.EBUSY, problem, str(work_dir))
        for debris in folder.rglob(f"*{_UNFINISHED}"):
            debris.unlink()
        if any(other.name != name for other in work_dir.glob(f"{_PREFIX}*")):
            source.notices.tell(
                f"{work_dir} also holds work for another model, text or engine, which is not used; "
                f"this run's is in {name}"
            )
        return cls(folder, is_kept=True)

    def part(self, name: str) -> "Work":
        (self.folder / name).mkdir(exist_ok=True)
        return Work(self.folder / name, is_kept=self.is_kept)

    def has(self, name: str) -> bool:
        """Whether the file is there and undamaged."""
        path = self.folder / name
        if name not in self._sound and self.is_kept and path.is_file():
            with path.open("rb") as file:
                if _checksum(file, path.stat().st_size - _CHECKSUM_BYTES) == file.read():
                    self._sound.add(name)
        return name in self._sound

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Return an empty file, which gets this name if the block succeeds."""
        path = self.folder / f"{name}{_UNFINISHED}"
        path.write_bytes(b"")
        try:
            yield path
            if self.is_kept:
                with path.open("r+b") as file:
                    file.write(_checksum(file, path.stat().st_size))
                    file.flush()
                    system.flush(file.fileno())
            system.replace(path, self.folder / name)
        finally:
            path.unlink(missing_ok=True)
        self._sound.add(name)

    def tensor(self, name: str, like: Tensor) -> Tensor:
        """Return the blocks in a file, as a tensor of the same type and shape as `like`."""
        region = InputFile.at(self.folder / name).region(0, like.nbytes)
        return replace(like, array=strided(name, region, like.array.dtype, like.array.shape))

    def save(self, name: str, arrays: Iterable[Array]) -> None:
        if self.is_kept:
            with self.writing(name) as path, path.open("wb") as file:
                for array in arrays:
                    np.save(file, array, allow_pickle=False)

    def load(self, name: str) -> Generator[Array, None, None]:
        """Yield what was saved, if anything."""
        if self.has(name):
            with (self.folder / name).open("rb") as file:
                while file.tell() < os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES:
                    yield np.load(file, allow_pickle=False)

    def remove(self, name: str) -> None:
        self._sound.discard(name)
        (self.folder / name).unlink(missing_ok=True)

    def stages(
        self, name: str, count: int, state: Sequence[Array], pipeline: Pipeline, *, latest: int
    ) -> Iterator[int]:
        """Yield the stages that a pass has yet to do, and save its `state` after each.

        If the pass had stopped at stage `latest` or before, `state` is put back as it was then.
        The first word of `name` is the title of the progress bar.
        """
        start = 0
        with closing(self.load(name)) as saved:
            if (stopped := int(next(saved, np.array(0)))) and stopped <= latest:
                start = stopped
                for array, kept in zip(state, saved, strict=True):
                    array[...] = kept
        with pipeline.progress(name.partition("-")[0], count - start) as advance:
            for stage in range(start, count):
                yield stage
                self.save(name, [np.array(stage + 1), *state])
                advance(1)


def _checksum(file: BinaryIO, size: int) -> bytes:
    """Digest the file's next `size` bytes."""
    digest = xxhash.xxh3_64()
    for start in range(0, size, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, size - start)))
    return digest.digest()
