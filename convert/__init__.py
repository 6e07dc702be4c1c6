"""Converting checkpoints, without torch and in constant memory."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conversion import Summary, convert

__all__ = ["Summary", "convert"]


def __getattr__(name: str) -> object:
    """Import the converter on first use, so that `generate` starts without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import conversion

    return getattr(conversion, name)
