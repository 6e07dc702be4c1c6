"""Converting checkpoints, without torch and in constant memory."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conversion import Summary, convert
    from .reports.packaging import PackageSummary, package

__all__ = ["PackageSummary", "Summary", "convert", "package"]


def __getattr__(name: str) -> object:
    """Import the converter on first use, so that `generate` starts without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".reports.packaging" if name.lower().startswith("package") else ".conversion"
    return getattr(import_module(module, __name__), name)
