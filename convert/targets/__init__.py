"""The output formats: a module each, with `plan(source, request) -> Blueprint`.

The source that `plan` gets already has the types that the user asked for.
"""

from collections.abc import Callable
from pathlib import Path

from ..tensors import Source
from . import container, gguf, hf, marian, npz, safetensors
from .blueprint import Blueprint, Request

OURS = "llama-convert"
TARGETS: dict[str, Callable[[Source, Request], Blueprint]] = {
    OURS: container.plan,
    "safetensors": safetensors.plan,
    "hf": hf.plan,
    "gguf": gguf.plan,
    "npz": npz.plan,
    "marian": marian.plan_upstream,
    "bergamot": marian.plan_fork,
}
_BY_SUFFIX = {".safetensors": "safetensors", ".gguf": "gguf", ".npz": "npz"}


def target_name(path: Path, to: str | None) -> str:
    name = to or _BY_SUFFIX.get(path.suffix.lower(), OURS)
    if name not in TARGETS:
        raise ValueError(f"unknown output format {name!r}; use one of {', '.join(TARGETS)}")
    return name
