"""What every output format plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...format.sinks import Sink
from ..running.tasks import Task
from ..tensors import Tensor


@dataclass(frozen=True)
class Request:
    label: str  # the output, for messages
    dtype: str | None
    layout: str


@dataclass
class OutputPlan:
    """A whole output, planned without reading any tensor. The file starts out as zeros."""

    size: int
    tensors: dict[str, Tensor]  # as they will be written
    tasks: Sequence[Task]
    finish: Callable[[Sink], None]  # writes headers and the like, after every task has run
    consume: Callable[[str, Any], object] = lambda name, result: None  # each step's, in order
    notices: list[str] = field(default_factory=list)
    # For an output that is a folder: the planned file's name in it, and the files beside that.
    member: str | None = None
    companions: dict[str, bytes] = field(default_factory=dict)
