"""Imports that wait until a feature needs them."""

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import _bootstrap


class MissingExtraError(ImportError):
    """A feature needs packages that are not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the {error.name} package: pip install 'llama-convert[{extra}]'",
            name=error.name,
        ) from error


def _forget_unfinished_imports() -> None:
    """Let a forked child import afresh what another thread of its parent was importing.

    Python has a lock for each such module, on which the child would otherwise wait for ever.
    """
    locks = getattr(_bootstrap, "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, _thread.get_ident()):
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                for part in [part for part in sys.modules if f"{part}.".startswith(f"{name}.")]:
                    del sys.modules[part]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_unfinished_imports)
