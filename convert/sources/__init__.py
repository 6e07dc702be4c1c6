"""The input formats: a module each, with `recognises(file, head)` and `read(file)`."""

from pathlib import Path

from ..inputs import InputFile
from ..tensors import Source
from . import container

_HEAD_BYTES = 4096
_FORMATS = (container,)


def open_source(path: str | Path, key: str | None = None) -> Source:
    """Describe a file, a folder or an hf:// name, recognised by content. No tensor is read."""
    file = InputFile.at(Path(path))
    with file.path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    for module in _FORMATS:
        if module.recognises(file, head):
            return module.read(file)
    raise file.error("unknown format")
