"""Accounting for the bytes of a file that its format does not explain."""

import re

from ...format.inputs import InputFile
from ...format.wording import counted
from ..source import Source
from .bad_input import HEAD_BYTES

# How a zip archive, a GGUF file, an .npy and the first pickle of a legacy checkpoint start.
_ANOTHER_SAVE = re.compile(rb"PK\x03\x04|GGUF|\x93NUMPY|\x80[\2-\5](\x95.{8})?\x8a\n", re.DOTALL)


def check_one_save(file: InputFile, unread: list[range]) -> None:
    with file.path.open("rb") as stream:
        for gap in unread:
            stream.seek(gap.start)
            if _ANOTHER_SAVE.match(stream.read(min(len(gap), HEAD_BYTES))):
                raise file.error(
                    "it holds several saves, one after another, as when torch.save is called twice "
                    "on one open file, or in a distributed checkpoint's .distcp; save everything "
                    "with one call, or give that checkpoint's folder"
                )


def note_unread(source: Source, file: InputFile, unread: list[range]) -> None:
    """List unexplained bytes, and refuse the file if they are another save."""
    if unread:
        check_one_save(file, unread)
        count, start = counted(sum(map(len, unread)), "byte"), unread[0].start
        source.left_out.append(f"{count} of {file.path.name} outside the model (from byte {start})")
