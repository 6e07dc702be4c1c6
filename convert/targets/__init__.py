"""The output formats: a module each.

A target first arranges the source, under its own names and before any type is chosen. With that
it returns the function that plans the output, once the tensors have their types.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ...format.container import StrPath
from ...format.dtypes import DTYPES, F16, F32, DType
from ...format.errors import listed
from ..quantizing.options import TYPE_NAMES
from ..source import Source
from . import container, gguf, hf, marian, npz, safetensors
from .output_plan import Planner, Request

OURS = "llama-convert"
Target = Callable[[Source, Request], tuple[Source, Planner]]


def _as_it_is(plan: Planner) -> Target:
    return lambda source, request: (source, plan)


TARGETS: dict[str, Target] = {
    OURS: _as_it_is(container.plan),
    "safetensors": _as_it_is(safetensors.plan),
    "hf": hf.arrange,
    "gguf": gguf.arrange,
    "npz": _as_it_is(npz.plan),
    "marian": _as_it_is(marian.plan_upstream),
    "bergamot": _as_it_is(marian.plan_fork),
}
_BY_SUFFIX = {".safetensors": "safetensors", ".gguf": "gguf", ".npz": "npz"}
# Names that other programs open, and would fail on if the file were one of ours.
_FOREIGN_NAME = re.compile(
    r".*\.(pth?|ckpt|pkl|pickle|onnx|h5|hdf5|keras|tflite|pb|msgpack|npy|pte|nemo|engine|mlmodel"
    r"|ggml|ggjt|llamafile|sft|safetensor|guff|zip|tar|gz|xz|zst|json)"
    r"|(((diffusion_)?pytorch|adapter|openvino)_model|ggml-model)([.-].*)?\.bin",
    re.IGNORECASE | re.DOTALL,
)
# Which of the types that can be asked for each target holds. The others hold them all.
_HOLDS: dict[str, Callable[[DType], bool]] = {
    **dict.fromkeys(("safetensors", "hf"), lambda dtype: dtype.is_plain),
    **dict.fromkeys(("marian", "bergamot"), lambda t: t in (F32, F16) or t.has_multiplier),
    "npz": lambda dtype: dtype in (F32, F16),
    "gguf": lambda dtype: not dtype.has_multiplier,
}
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
    if not to and _FOREIGN_NAME.fullmatch(Path(dst).name):
        raise ValueError(
            f"{dst} is named as a format that is not written here; end another name in .bin, "
            ".safetensors, .gguf or .npz, or choose the format with --to"
        )
    return name


def check_types(target: str, names: Iterable[str]) -> None:
    """Refuse a type that would be rounded to, only to be written as f32 with its errors."""
    holds = _HOLDS.get(target, lambda dtype: True)
    for name in names:
        if name in DTYPES and not holds(DTYPES[name]):
            others = [other for other in TYPE_NAMES if holds(DTYPES[other])]
            raise ValueError(
                f"{target} output cannot hold {name}; use one of {listed(others)}, or write a "
                ".bin file"
            )


def check_options(target: str, used: Mapping[str, object]) -> None:
    """Refuse each flag that is true in `used` and means nothing for this target."""
    for flag, targets in _TAKES.items():
        if used[flag] and target not in targets:
            lack = "has no layouts" if flag == "--layout" else f"takes no {flag}"
            raise ValueError(
                f"{target} output {lack}; leave out {flag}, which is only for "
                f"{' and '.join(targets)} files"
            )
