"""One team of threads for torch and the kernels, and what to do when the host is busy."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ... import native
from ...native import system

_OMP_PAUSE_SOFT = 1


class _ThisThread(threading.local):
    allowed = 0  # the threads that the model's call in progress may use; 0 outside any
    for_torch = 0  # those of them that torch's own operations use at present


_this_thread = _ThisThread()


@functools.cache
def _torch_function(name: str) -> Any:
    # A library's handle also searches what it links to, so this finds torch's own OpenMP and MKL.
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def _end_team() -> None:
    """End this thread's OpenMP team before it forks, or the child would wait for its members."""
    if _torch_function("GOMP_parallel") and (pause := _torch_function("omp_pause_resource_all")):
        pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_team)


@functools.cache
def _quota() -> int | None:
    return system.cpu_quota()


@functools.cache
def share_torch_threads() -> None:
    """Run the kernels on torch's OpenMP team, where it has one that they can enter.

    That team spins for a while after each of torch's operations, so a second pool would have to
    fight it for the cores.
    """
    if entry := _torch_function("GOMP_parallel"):
        native.share_threads(ctypes.cast(entry, ctypes.c_void_p).value or 0)


def kernel_threads() -> int:
    """Return the threads for the next kernel. This runs hundreds of times a token.

    While the team rests, because a busy host made it late, torch's operations would stall on it
    just as the kernels did. So within a model's call they keep to the calling thread.
    """
    if not (allowed := _this_thread.allowed):
        return _within_quota(torch.get_num_threads())
    for_torch = 1 if native.team_is_resting() else allowed
    if for_torch != _this_thread.for_torch:
        _this_thread.for_torch = for_torch
        _set_own_threads(for_torch)
    return allowed


@contextmanager
def without_team() -> Iterator[None]:
    """Start none of OpenMP's threads. A child that is forked afterwards would wait for them."""
    before = torch.get_num_threads()
    try:
        _set_own_threads(1)
        yield
    finally:
        _set_own_threads(before)


def manage_threads(model: Any) -> None:
    """Let `kernel_threads` steer torch's threads too, for as long as a call of the model lasts."""
    for name in ("forward", "generate"):
        if hasattr(type(model), name):
            setattr(model, name, _ManagedCall(model, name))


class _ManagedCall:
    """Stands in for a method. Unlike a closure, it survives pickling and copying."""

    def __init__(self, model: Any, name: str) -> None:
        self.__self__, self.__name__ = model, name

    @property
    def __func__(self) -> Any:
        return getattr(type(self.__self__), self.__name__)

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # transformers reads the method's signature
        return self.__func__.__get__(self.__self__)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _this_thread.allowed:
            return self.__wrapped__(*args, **kwargs)
        before = _this_thread.for_torch = torch.get_num_threads()
        try:
            _this_thread.allowed = _within_quota(before)
            kernel_threads()
            return self.__wrapped__(*args, **kwargs)
        finally:
            _this_thread.allowed = 0
            if _this_thread.for_torch != before:
                _set_own_threads(before)


def _within_quota(threads: int) -> int:
    return min(threads, _quota() or threads)  # torch's default counts the host's cores


def _set_own_threads(count: int) -> None:
    """Unlike torch.set_num_threads, this is cheap and leaves the process's other threads alone."""
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if setter := _torch_function(name):
            setter(count)
