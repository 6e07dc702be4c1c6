"""What opening a Decoder and an Encoder have in common."""

import operator
import os
from contextlib import ExitStack

from ..format.container import StrPath
from ..format.errors import printable
from ..loader.model import Model
from ..loader.opening import Options, open_model
from ..loader.variants.copies import as_container
from ..models.binding import Binding
from .network import bind_tensors


def label_of(path: StrPath) -> str:
    return printable(os.fsdecode(path))


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and (threads := operator.index(threads)) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def open_bound(
    path: StrPath, options: Options, opened: ExitStack
) -> tuple[StrPath, Model, Binding]:
    """Return the path of the file that is mapped too: for GGUF, that is a copy."""
    mapped = opened.enter_context(as_container(path))
    model = opened.enter_context(open_model(mapped, options))
    return mapped, model, bind_tensors(model, model.assets, model.metadata, label_of(path))
