"""What every output format is asked for, and what it plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...format.sinks import Sink
from ..running.tasks import Task
from ..source import Source
from ..tensors import Tensor


@dataclass(frozen=True)
class Request:
    label: str  # the output's path
    dtype: str | None  # the main tensor type, if one was asked for
    layout: str
    file_type: str | None = None  # the name of the mix of types, such as "q4_k_m"
    max_shard_size: int | None = None  # bytes
    metadata: Mapping[str, Any] = field(default_factory=dict)  # to set in the target's own way
    provenance: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class PlannedFile:
    """One file that holds tensors. It starts out as zeros."""

    size: int
    tasks: Sequence[Task]
    finish: Callable[[Sink], None]  # writes headers and the like, after every task has run
    consume: Callable[[str, Any], object] = lambda name, result: None  # each step's, in order
    name: str | None = None  # in a folder or a set of shards; otherwise it is the output itself


@dataclass
class OutputPlan:
    """A whole output, planned without reading any tensor."""

    tensors: dict[str, Tensor]  # as they will be written
    files: list[PlannedFile]
    is_folder: bool = False  # otherwise named files lie beside the output's path
    companions: dict[str, bytes] = field(default_factory=dict)  # small files, by relative path
    # Whether an existing file of this relative path would be taken for part of the new model.
    supersedes: Callable[[str], object] = lambda name: False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) + sum(map(len, self.companions.values()))


# Plans the output for an arranged source whose tensors have got their types.
Planner = Callable[[Source, Request], OutputPlan]
