"""The check for names that came from a file and are about to become part of a path."""

from pathlib import PureWindowsPath

_MAX_NAME_BYTES = 255
_CONSOLES = ("CONIN$", "CONOUT$")  # Windows devices that pathvalidate does not list


def stays_inside(name: str, *, to_read: bool = False) -> bool:
    """Whether this relative path, with `/` between its parts, is an ordinary file in its folder.

    A name to write must be valid on every system, and not hidden. A name `to_read` need only be
    valid on this one.
    """
    from pathvalidate import is_valid_filename  # here, since most commands check no name

    if not name.isprintable() or "\\" in name or PureWindowsPath(name).anchor:
        return False
    parts = name.split("/")
    if to_read:
        return all(
            part == "." or (part != ".." and is_valid_filename(part, platform="auto"))
            for part in parts
        )
    # Windows takes `nul .tar.gz` for a device too, so the text before the first dot is checked.
    stems = [part.partition(".")[0].rstrip() for part in parts]
    return all(
        is_valid_filename(text, max_len=_MAX_NAME_BYTES, additional_reserved_names=_CONSOLES)
        for text in (*parts, *stems)
    )
