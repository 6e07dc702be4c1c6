"""Which experts a file holds and where, checked to be regular enough to share slots."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...format.container import Container
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.experts import find_experts, number_in_name, role_name
from ...format.header import MODEL
from ...format.records import UNSET
from ...format.specs import PAGE, TensorSpec, round_up


class Role(NamedTuple):
    """A tensor that every expert of a layer has."""

    name: str
    spec: TensorSpec  # of one expert's tensor, as it is stored
    records: Sequence[int]  # one an expert, or only the stack's
    offsets: Sequence[int]  # in the file, one an expert
    stacked: bool

    @property
    def room(self) -> int:
        return round_up(self.spec.size, PAGE)

    def locate(self, expert: int) -> tuple[int, int]:
        """Give the record that holds an expert, and the number there of its first piece."""
        if self.stacked:
            return self.records[0], expert * self.spec.piece_count
        return self.records[expert], 0


class ExpertLayer(NamedTuple):
    roles: Sequence[Role]  # in the file's order, which is also their order in a slot
    experts: int

    @property
    def slot_bytes(self) -> int:
        return sum(role.room for role in self.roles)


def refuse_unmarked_experts(container: Container) -> None:
    """For a file that marks no experts, say so if a new conversion would. Granite's are such."""
    index = container.index
    shapes = {name: index.spec(number).shape for name, number in index.tensors.items()}
    if container.header.kind == MODEL and find_experts(shapes):
        raise FormatError(
            f"{container.label}: the release that wrote it did not mark this model's experts, so "
            "the cache cannot read them; convert it again, or leave the expert budget out"
        )


def expert_layers(container: Container) -> dict[int, ExpertLayer]:
    """Describe each layer that has experts, in ascending order."""
    index = container.index
    layer_of = index.records["expert_layer"]
    marked = (layer_of != UNSET).nonzero()[0]
    if container.header.kind != MODEL or not len(marked):
        refuse_unmarked_experts(container)
        raise FormatError(f"{container.label}: not a model with experts; open it with load")
    members: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for record, layer in zip(marked.tolist(), layer_of[marked].tolist(), strict=True):
        name = index.names[record]
        members[layer][name if index.spec(record).stacked else role_name(name)].append(record)
    layers = {}
    for layer in sorted(members):
        roles = [_role(container, name, records) for name, records in members[layer].items()]
        experts = len(roles[0].offsets)
        for role in roles:
            if len(role.offsets) != experts:
                problem = f"it has {len(role.offsets)} experts and '{roles[0].name}' has {experts}"
                raise _irregular(container, role.name, problem)
        layers[layer] = ExpertLayer(roles, experts)
    return layers


def _role(container: Container, name: str, records: list[int]) -> Role:
    index = container.index
    spec = index.spec(records[0])
    if spec.stacked and len(records) == 1:
        start = index.offset(records[0])
        one = replace(spec, shape=spec.shape[1:], stacked=False)
        return Role(name, one, records, range(start, start + spec.size, spec.stride), True)

    numbers = index.records["expert_number"][records].tolist()
    ordered = sorted(zip(numbers, records, strict=True))
    for expected, (number, record) in enumerate(ordered):
        tensor, found = index.names[record], index.spec(record)
        if number != expected:
            raise _irregular(container, name, f"expert {expected} is missing, or one is repeated")
        if number_in_name(tensor) != number:
            raise _irregular(container, name, f"'{tensor}' is recorded as expert {number}")
        if found is not spec and found != spec:
            raise FormatError(
                f"{container.label}: '{tensor}' is {found.dtype} {found.shape} but "
                f"'{index.names[records[0]]}' is {spec.dtype} {spec.shape}, so they cannot share "
                "slots; convert the model with one type for all the experts of a layer"
            )
    if not spec.size:
        raise _irregular(container, name, "its tensors are empty")
    records = [record for _, record in ordered]
    return Role(name, spec, records, index.records["offset"][records].tolist(), False)


def _irregular(container: Container, role: str, problem: str) -> FormatError:
    return FormatError(
        f"{container.label}: the experts of '{role}' are irregular: {problem}; {FETCH_AGAIN}"
    )
