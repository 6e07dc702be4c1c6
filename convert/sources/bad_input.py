"""Explaining a file that is not a model, or that holds more than its model."""

import re

from ...format.errors import FETCH_AGAIN, FormatError, counted
from ...format.inputs import InputFile
from ..source import Source

HEAD_BYTES = 4096  # enough to recognise any format, and for the header of any supported .npy
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_UNPACK = "unpack it and give the model inside"
_EXPORT = "which is not supported; export its weights as safetensors or npz"

# Failed downloads, which can stand in for a file of any kind.
_STAND_INS = {
    _TEXT_START + rb"version https://(git-lfs|hawser)\.github\.com/spec": (
        "a Git LFS pointer, not the file itself; install Git LFS and run `git lfs pull`"
    ),
    _TEXT_START
    + rb"(?i:(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html|head|body)[\s>])": (
        "an HTML web page, not the file itself; sign in if the site asks, and use the direct "
        "download link"
    ),
    rb"(\.\./)*(\.git|/?annex)/(annex/)?objects/": "a git-annex pointer; run `git annex get`",
    rb"(\.\./)+blobs/[0-9a-f]{40,64}\s*$": (
        "a symbolic link saved as text; copy the download cache again, following links"
    ),
}
_OTHER_FORMATS = {
    rb"\x1f\x8b": f"a gzip file; {_UNPACK}",
    rb"BZh[1-9]": f"a bzip2 file; {_UNPACK}",
    rb"\xfd7zXZ\0": f"an xz file; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"a Zstandard file; {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7-Zip archive; {_UNPACK}",
    rb"Rar!": f"a RAR archive; {_UNPACK}",
    rb"(?=.{257}ustar)(.{1024})?(sys_info|pickle|tensors|storages)\0": (
        "a PyTorch tar checkpoint from before version 0.1.10, which is not supported; load it "
        "with torch.load and save it again"
    ),
    rb".{257}ustar": f"a tar archive; {_UNPACK}",
    rb"\x89HDF": f"an HDF5 (Keras) file, {_EXPORT}",
    rb".{4}TFL3": f"a TensorFlow Lite model, {_EXPORT}",
    rb"\x08[\x03-\x10]\x12": f"probably an ONNX model, {_EXPORT}",
    rb"\x80[\2-\5]": "a plain Python pickle, or a truncated checkpoint; save it with torch.save",
    _TEXT_START + rb"<(\?xml|Error>)": f"XML, probably a server's error message; {FETCH_AGAIN}",
    _TEXT_START + rb'\{\s*"': (
        "JSON, not weights: a configuration or a server's error message; give the model's folder "
        "or its weights"
    ),
    rb"\0+$": f"it starts with only zeros, like a download that never finished; {FETCH_AGAIN}",
}
_PLAIN_TEXT = re.compile(rb"[ -~\s]+")

# How a zip archive, a GGUF file, an .npy and the first pickle of a legacy checkpoint start.
_ANOTHER_SAVE = re.compile(rb"PK\x03\x04|GGUF|\x93NUMPY|\x80[\2-\5](\x95.{8})?\x8a\n", re.DOTALL)


def read_head(file: InputFile) -> bytes:
    with file.path.open("rb") as stream:
        return stream.read(HEAD_BYTES)


def _described(head: bytes, table: dict[bytes, str]) -> str | None:
    return next((text for start, text in table.items() if re.match(start, head, re.DOTALL)), None)


def check_not_stand_in(file: InputFile, head: bytes) -> None:
    if problem := _described(head, _STAND_INS):
        raise file.error(problem)


def unrecognised(file: InputFile, head: bytes) -> FormatError:
    if not head:
        return file.error(f"the file is empty; {FETCH_AGAIN}")
    if problem := _described(head, _STAND_INS) or _described(head, _OTHER_FORMATS):
        return file.error(problem)
    if _PLAIN_TEXT.fullmatch(head):
        found = f"text that starts '{head.decode().strip():.60}'"
    else:
        found = f"{file.size} bytes that start {head[:8].hex(' ')}"
    return file.error(
        f"unknown format, or truncated ({found}); give a PyTorch, safetensors, GGUF, ggml, Marian, "
        "NumPy or llama-convert file, or a model's folder"
    )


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
