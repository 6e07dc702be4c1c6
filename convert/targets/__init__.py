"""The output formats: a module each, with `plan(source, request) -> OutputPlan`.

The source that `plan` gets already has the types that the user asked for.
"""

import os
from collections.abc import Callable, Mapping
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
# Formats that we do not write, whose loaders would fail on one of our files.
_FOREIGN_SUFFIXES = (".pth", ".pt", ".ckpt", ".onnx", ".h5", ".keras", ".tflite", ".npy", ".ggml")
# The targets that each option applies to.
_TAKES = {
    "--layout": (OURS, "marian"),
    "--max-shard-size": ("hf", "gguf"),
    "--set": (OURS, "hf", "gguf", "safetensors"),
    "--chat-template": (OURS, "hf", "gguf"),
}


def target_name(dst: StrPath, to: str | None) -> str:
    name = to.lower() if to else _BY_SUFFIX.get(Path(dst).suffix.lower(), OURS)
    if name != "hf" and not os.path.basename(dst):  # Path would drop the last separator
        raise ValueError(f"{dst} names a folder; add a file's name, or --to hf to write a folder")
    if name not in TARGETS:
        raise ValueError(f"unknown output format {to!r}; use one of {', '.join(TARGETS)}")
    return name


def suffix_warnings(dst: StrPath, to: str | None) -> list[str]:
    if to or (suffix := Path(dst).suffix.lower()) not in _FOREIGN_SUFFIXES:
        return []
    return [
        f"{dst} is written in llama-convert's own format, which programs that read {suffix} files "
        "cannot open; end the name in .bin, .safetensors, .gguf or .npz, or choose with --to"
    ]


def check_options(target: str, used: Mapping[str, object]) -> None:
    """Refuse each flag that is true in `used` and means nothing for this target."""
    for flag, targets in _TAKES.items():
        if used[flag] and target not in targets:
            lack = "has no layouts" if flag == "--layout" else f"takes no {flag}"
            raise ValueError(
                f"{target} output {lack}; leave out {flag}, which is only for "
                f"{' and '.join(targets)} files"
            )
