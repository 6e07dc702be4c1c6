"""Importing and computing on first use, safely across a fork."""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import _bootstrap
from typing import Any, Generic, Self, TypeVar, overload

Value = TypeVar("Value")

# A fork waits for this lock, so that the child never inherits it held.
_LOADING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOADING.acquire,
        after_in_parent=_LOADING.release,
        after_in_child=_LOADING.release,
    )


class cached_property(Generic[Value]):  # noqa: N801 (it stands in for functools')
    """Like functools', without the lock of Python 3.11, which a forked child may inherit held.

    Threads that race for the value each compute it, and all get the first result.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._value(instance))

    def _value(self, instance: object) -> Value:
        return self._compute(instance)


class once_property(cached_property[Value]):  # noqa: N801
    """A cached property that is too costly for each of many threads to compute."""

    def _value(self, instance: object) -> Value:
        with _LOADING:
            known = vars(instance)
            if self._name not in known:
                known[self._name] = self._compute(instance)
            value: Value = known[self._name]
            return value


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
