"""The output formats: a module each, with `plan(source, request) -> OutputPlan`.

The source that `plan` gets already has the types that the user asked for.
"""

import os
from collections.abc import Callable
from pathlib import Path

from ...format.container import StrPath
from ..tensors import Source
from . import container, gguf, hf, marian, npz, safetensors
from .output_plan import OutputPlan, Request

OURS = "llama-convert"
TARGETS: dict[str, Callable[[Source, Request], OutputPlan]] = {
    OURS: container.plan,
    "safetensors": safetensors.plan,
    "hf": hf.plan,
    "gguf": gguf.plan,
    "npz": npz.plan,
    "marian": marian.plan_upstream,
    "bergamot": marian.plan_fork,
}
_BY_SUFFIX = {".safetensors": "safetensors", ".gguf": "gguf", ".npz": "npz"}


def target_name(dst: StrPath, to: str | None) -> str:
    name = to or _BY_SUFFIX.get(Path(dst).suffix.lower(), OURS)
    if name != "hf" and not os.path.basename(dst):  # Path would drop the last separator
        raise ValueError(f"{dst} names a folder; add a file's name, or --to hf to write a folder")
    if name not in TARGETS:
        raise ValueError(f"unknown output format {name!r}; use one of {', '.join(TARGETS)}")
    return name
