"""Names that came from a file and are about to become part of a path."""

import re

_MAX_NAME_BYTES = 255
# Windows' separator, drives and streams, wildcards and dropped endings, and hidden files.
_UNSAFE = re.compile(r'[\\:<>"|?*]|^\.|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.I)


def stays_inside(name: str) -> bool:
    """Whether this relative path, with `/` between its parts, is an ordinary file everywhere."""
    return all(map(_is_plain, name.split("/")))


def _is_plain(name: str) -> bool:
    return (
        name.isprintable()
        and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        and not _UNSAFE.search(name)
        and not _WINDOWS_DEVICE.fullmatch(name)
    )
