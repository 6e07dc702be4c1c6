"""Windows' spelling of paths of any length. This module makes no system call."""

import ntpath
import os

_VERBATIM, _DEVICE, _NETWORK = "\\\\?\\", "\\\\.\\", "\\\\"


def long_path(path: str | os.PathLike[str]) -> str:
    # Windows takes a prefixed path as it stands, so "..", "." and "/" are resolved first.
    absolute = ntpath.abspath(path)
    if absolute.startswith((_VERBATIM, _DEVICE)):
        return absolute
    if absolute.startswith(_NETWORK):
        return f"{_VERBATIM}UNC\\{absolute.removeprefix(_NETWORK)}"
    return _VERBATIM + absolute
