"""Doing work on first use, in a way that the child of a fork can go on with."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

Value = TypeVar("Value")

# Held while code that threads share imports a module. A fork waits for it, since the child would
# otherwise inherit that module's import lock from a thread that it does not have.
IMPORTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=IMPORTING.acquire,
        after_in_parent=IMPORTING.release,
        after_in_child=IMPORTING.release,
    )


class cached_property(Generic[Value]):  # noqa: N801 (it stands in for functools')
    """functools' takes a lock on Python 3.11, which a forked child may inherit held.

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


class importing_property(cached_property[Value]):  # noqa: N801
    """A cached property that may import modules. It is computed once, and a fork waits for it."""

    def _value(self, instance: object) -> Value:
        with IMPORTING:
            known = vars(instance)
            if self._name not in known:
                known[self._name] = self._compute(instance)
            value: Value = known[self._name]
            return value
