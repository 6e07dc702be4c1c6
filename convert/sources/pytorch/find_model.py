"""Finding the model among the parts of a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....format.errors import listed, with_count
from ....format.index import MAX_NAME_BYTES
from ....format.inputs import LIFT, InputFile, allowed
from ..keys import EVERYTHING
from ..limits import MAX_NESTING
from .tensors import is_tensor, makes_tensor
from .unpickling import APPENDED, Loaded, Object, Reference

Part = tuple[str, Any]  # name, value

_FREE_VISITS = 1 << 17
_VISITS_A_STEP = 4
_NAME_CHARACTERS_A_VISIT = 64
_COMPOUND = (Object, Reference, list, tuple)
_COMPOUND_TYPES = frozenset(_COMPOUND)
_LONG_LEAF = 64  # items; a longer one is remembered, in case it is shared
_LONG_NAME = "a very long key".ljust(MAX_NAME_BYTES + 1, ".")  # one object, so cheap to compare
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PACKED_WEIGHTS = "_packed_params"  # a plain attribute, but where quantised modules keep weights

_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state")
_LIKELY_MODEL_KEYS = (*_MODEL_KEYS, "net", "network", "weights", "params")
_TRAINING_STATE = re.compile(
    r"(.*[_.-])?(optim(i[sz]er)?s?|opt|(lr_?)?schedulers?|(grad|loss|amp)_?scaler|rng|random_state"
    r"|callbacks|loops|hyper_parameters|hparams|args)([_-].*|[A-Z0-9])?"
)
_AVERAGED_COPY = re.compile(r"(.*[_.-])?(ema|swa)([_.-].*)?", re.IGNORECASE)
_LONGEST_ROLE = 64  # characters; a longer name is not matched, which would be slow
_MOST_REPORTED = 24
_VERSIONS = "_metadata"  # an attribute of what state_dict() returns
_UNNAMED = "tensor"


class Tree:
    def __init__(self, file: InputFile, loaded: Loaded) -> None:
        self.file, self.root = file, loaded.value
        self._visits_left = allowed(_FREE_VISITS + _VISITS_A_STEP * loaded.steps)
        self._parts: dict[int, list[Part]] = {}
        self._unsaved: dict[int, list[Part]] = {}  # for modules: what state_dict() leaves out
        self._tensors: set[int] = set()
        self._long_leaves: set[int] = set()
        names_tensors = loaded.references or any(map(makes_tensor, loaded.globals))
        self._holders = self._find_holders() if names_tensors else set()

    def is_tensor(self, value: Any) -> bool:
        return id(value) in self._tensors

    def is_module(self, value: Any) -> bool:
        return id(value) in self._unsaved

    def holds_tensors(self, value: Any) -> bool:
        return id(value) in self._holders

    def parts(self, value: Any) -> list[Part]:
        parts = self._parts.get(id(value), [])
        self._spend(len(parts))
        return parts

    def tensors_in(self, value: Any) -> set[int]:
        """Return the identities of the tensors in `value`."""
        seen, waiting = {id(value)}, [value]
        while waiting:
            for _, part in self.parts(waiting.pop()):
                if self.holds_tensors(part) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(part)
        return seen & self._tensors

    def join(self, prefix: str, name: str) -> str:
        joined = f"{prefix}.{name}" if prefix and name else prefix or name
        if len(joined) > MAX_NAME_BYTES:
            raise self.file.error(
                f"tensor name '{joined:.60}…' is over the limit of {MAX_NAME_BYTES} bytes"
            )
        self._spend(1 + len(joined) // _NAME_CHARACTERS_A_VISIT)
        return joined

    def flatten(
        self, name: str, value: Any, omitted: list[Part], above: tuple[int, ...] = ()
    ) -> Iterator[Part]:
        """Yield the tensors in `value` by dotted name; add the other parts to `omitted`."""
        if self.is_tensor(value):
            yield name, value
        elif id(value) not in above:  # a reference back to a parent adds nothing
            if len(above) >= MAX_NESTING:
                raise self.file.error(f"its nesting is over the limit of {MAX_NESTING} levels")
            for key, part in self._unsaved.get(id(value), ()):
                self._spend(1)
                if self.holds_tensors(part):
                    omitted.append((self.join(name, key), part))
            for key, part in self.parts(value):
                if self.holds_tensors(part):
                    yield from self.flatten(
                        self.join(name, key), part, omitted, (*above, id(value))
                    )
                elif not self.is_module(value):
                    omitted.append((self.join(name, key), part))

    def _spend(self, visits: int) -> None:
        self._visits_left -= visits
        if self._visits_left < 0:
            raise self.file.error(
                f"its pickle repeats shared parts, to a size over the limit; {LIFT}"
            )

    def _find_holders(self) -> set[int]:
        parents: dict[int, list[int]] = defaultdict(list)
        waiting = [self.root]
        while waiting:
            value = waiting.pop()
            if id(value) in self._parts or id(value) in self._tensors:
                continue
            if is_tensor(value):
                self._tensors.add(id(value))
                continue
            parts = self._parts[id(value)] = self._list_parts(value)
            for _, part in (*parts, *self._unsaved.get(id(value), ())):
                if isinstance(part, _COMPOUND) and not self._is_leaf(part):
                    parents[id(part)].append(id(value))
                    waiting.append(part)
        holders, climbing = set(self._tensors), list(self._tensors)
        while climbing:
            found = set(parents.pop(climbing.pop(), ())) - holders
            holders |= found
            climbing += found
        return holders

    def _is_leaf(self, value: Any) -> bool:
        """Whether this is a list or a dict of plain values, of which a file may have millions."""
        if isinstance(value, list | tuple):
            count, parts = len(value), iter(value)
        elif isinstance(value, Object) and not value.maker and value.state is None:
            count, parts = len(value.entries), (part for _, part in value.entries)
        else:
            return False
        if id(value) not in self._long_leaves:
            self._spend(count)
            if not _COMPOUND_TYPES.isdisjoint(map(type, parts)):
                return False
            if count > _LONG_LEAF:
                self._long_leaves.add(id(value))
        return True

    def _list_parts(self, value: Any) -> list[Part]:
        if not isinstance(value, Object):
            return self._entries(value)
        is_traced = value.maker == "torch.fx.graph_module.reduce_graph_module" and value.args
        state = value.args[0] if is_traced else value.state
        # An object with __slots__ has two tables of attributes.
        tables = state if isinstance(state, tuple) and len(state) == 2 else (state,)
        if all(
            table is None or (isinstance(table, Object) and not table.maker) for table in tables
        ):
            attributes = [part for table in tables for part in self._entries(table)]
        else:
            attributes = [("", state)]
        by_name = dict(attributes)
        if all(isinstance(by_name.get(table), Object) for table in _MODULE_TABLES):
            return self._module_parts(value, by_name)
        entries = self._entries(value)
        # Dicts with attribute access are saved with each entry twice.
        listed = {(name, id(part)) for name, part in entries} if attributes else ()
        arguments = [] if _pairs_argument(value) else self._entries(value.args)
        return entries + [a for a in attributes if (a[0], id(a[1])) not in listed] + arguments

    def _module_parts(self, module: Object, attributes: dict[str, Any]) -> list[Part]:
        parameters, buffers, modules = (self._entries(attributes.pop(t)) for t in _MODULE_TABLES)
        match attributes.pop("_non_persistent_buffers_set", None):
            case Object(args=(list(names),)):  # before protocol 4: set([…])
                self._spend(len(names))
            case other:
                names = [name for _, name in self._entries(other)]
        unsaved = {_key_text(name, 0) for name in names}
        if _PACKED_WEIGHTS in attributes:
            modules.append((_PACKED_WEIGHTS, attributes.pop(_PACKED_WEIGHTS)))
        self._unsaved[id(module)] = [b for b in buffers if b[0] in unsaved] + [*attributes.items()]
        return parameters + [b for b in buffers if b[0] not in unsaved] + modules

    def _entries(self, value: Any) -> list[Part]:
        if isinstance(value, list | tuple):
            self._spend(len(value))
            return [(str(i), part) for i, part in enumerate(value) if isinstance(part, _COMPOUND)]
        if not isinstance(value, Object):
            return []
        pairs = _pairs_argument(value)
        self._spend(len(value.entries) + len(pairs))
        entries = [*(pair for pair in pairs if _is_pair(pair)), *value.entries]
        return [(_key_text(key, index), part) for index, (key, part) in enumerate(entries)]


def _pairs_argument(value: Object) -> list[Any]:
    """Python 2 saved an OrderedDict as a call on a list of pairs."""
    is_call = value.maker == "collections.OrderedDict" and value.args
    return value.args[0] if is_call and isinstance(value.args[0], list) else []


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _key_text(key: Any, position: int) -> str:
    if isinstance(key, str):
        return key if len(key) <= MAX_NAME_BYTES else _LONG_NAME
    if isinstance(key, bytes) and len(key) <= _NAME_CHARACTERS_A_VISIT:
        return key.decode(errors="backslashreplace")
    if key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() <= 64):
        return str(key)
    return str(position) if key is APPENDED else f"#{position}"


@dataclass
class Model:
    tensors: dict[str, Any] = field(default_factory=dict)  # name: its object in the pickle
    left_out: list[str] = field(default_factory=list)
    key: str = ""  # the dotted path under which the tensors lie


def find_model(tree: Tree, key: str | None) -> Model:
    omitted: list[Part] = []
    if key in (None, "", EVERYTHING) and tree.is_tensor(tree.root):
        return Model({_UNNAMED: tree.root})
    if key is None:
        key, roots = _guess(tree, omitted)
    elif key in ("", EVERYTHING):
        roots = [("", tree.root)]
    else:
        roots = _follow(tree, key.removesuffix("."), omitted)
    model = Model(key=key.removesuffix("."))
    for root_name, root in roots:
        for name, value in tree.flatten(root_name, root, omitted):
            if model.tensors.setdefault(name, value) is not value:
                raise tree.file.error(f"two tensors are both named '{name}'; choose with --key")
    model.left_out = _report(tree, omitted, set(map(id, model.tensors.values())))
    return model


def _report(tree: Tree, omitted: list[Part], kept: set[int]) -> list[str]:
    """Describe what is left out, tensors first. Further names for kept tensors are no loss."""
    omitted = [p for p in omitted if tree.holds_tensors(p[1]) or not p[0].endswith(_VERSIONS)]
    omitted.sort(key=lambda part: not tree.holds_tensors(part[1]))
    report = []
    for name, value in omitted[:_MOST_REPORTED]:
        if not tree.holds_tensors(value):
            report.append(name)
        elif lost := tree.tensors_in(value) - kept:
            report.append(with_count(name, len(lost)))
    if len(omitted) > _MOST_REPORTED:
        report.append(f"{len(omitted) - _MOST_REPORTED} more entries")
    return report


def _follow(tree: Tree, key: str, omitted: list[Part]) -> list[Part]:
    """Find what lies under a dotted path, whether its dots are levels or parts of a name."""
    roots, waiting = [], [("", tree.root)]
    while waiting:
        path, value = waiting.pop()
        for name, part in tree.parts(value):
            name = tree.join(path, name)
            if not tree.holds_tensors(part):
                omitted.append((name, part))
            elif name == key:
                roots.append((key.rpartition(".")[2] if tree.is_tensor(part) else "", part))
            elif name.startswith(key + "."):
                roots.append((name.removeprefix(key + "."), part))
            elif key.startswith(name + ".") and not tree.is_tensor(part):
                waiting.append((name, part))
            else:
                omitted.append((name, part))
    if not roots:
        choices = [name for name, part in omitted if tree.holds_tensors(part)]
        raise tree.file.error(f"no tensors lie under --key {key}; it holds {listed(choices)}")
    return roots


def _guess(tree: Tree, omitted: list[Part]) -> tuple[str, list[Part]]:
    """Return the model's path, and its parts."""
    path, value = "", tree.root
    for _ in range(MAX_NESTING):
        if tree.is_tensor(value) or tree.is_module(value):
            return path, [("", value)]
        if _is_optimizer(tree, value):
            raise tree.file.error(
                "it holds an optimizer's state and no model; "
                f"give the model's file, or keep it all with --key {EVERYTHING}"
            )
        parts = tree.parts(value)
        kept = [p for p in parts if tree.holds_tensors(p[1]) and not _is_side_data(tree, p)]
        inner = _inner_model(tree, kept, nested=bool(path) and not _is_checkpoint(tree, value))
        chosen = {id(part) for part in ([inner] if inner else kept)}
        omitted += [(tree.join(path, p[0]), p[1]) for p in parts if id(p) not in chosen]
        if not inner:
            if not kept and tree.holds_tensors(value):
                names = [name for name, part in omitted if tree.holds_tensors(part)]
                raise tree.file.error(
                    f"it holds training state ({listed(names)}) and no model; choose with --key"
                )
            return path, kept
        path, value = tree.join(path, inner[0]), inner[1]
    raise tree.file.error(f"its nesting is over the limit of {MAX_NESTING} levels")


def _inner_model(tree: Tree, parts: list[Part], *, nested: bool) -> Part | None:
    """Return the one part that is the model, or None if they make it up together.

    Where the parts are `nested` in what may be a model already, their names count for less.
    """
    groups = [part for part in parts if not tree.is_tensor(part[1])]
    loose = [part for part in parts if tree.is_tensor(part[1])]
    known = [part for part in groups if part[0] in _MODEL_KEYS]
    if known and not nested:
        if len({id(value) for _, value in known}) == 1:
            return known[0]
        rivals = known
    else:
        groups = [part for part in groups if not _is_named(_AVERAGED_COPY, part)] or groups
        if any("." in name for name, _ in loose):  # a state dict with some compound entries
            return None
        rivals = [part for part in groups if _is_state_dict(tree, part[1])]
        if len(groups) == 1 and not (nested and loose):
            name, value = groups[0]
            if name in _LIKELY_MODEL_KEYS or _is_checkpoint(tree, value):
                return groups[0]
        if nested or not all(_is_scalar(p[1]) or _is_named(_TRAINING_STATE, p) for p in loose):
            return None
        if len(rivals) < 2:
            return rivals[0] if len(groups) == len(rivals) == 1 else None
    raise tree.file.error(
        f"it holds several models: {', '.join(_report(tree, rivals, set()))}"
        f"; choose one with --key, or keep everything with --key {EVERYTHING}"
    )


def _is_named(role: re.Pattern[str], part: Part) -> bool:
    return len(part[0]) <= _LONGEST_ROLE and bool(role.fullmatch(part[0]))


def _is_side_data(tree: Tree, part: Part) -> bool:
    if tree.is_tensor(part[1]):
        return False
    return _is_named(_TRAINING_STATE, part) or _is_optimizer(tree, part[1])


def _is_checkpoint(tree: Tree, value: Any) -> bool:
    """Whether this holds a model beside an optimizer, however deep in the file it lies."""
    parts = [] if tree.is_module(value) else tree.parts(value)
    has_model = any(name in _LIKELY_MODEL_KEYS and tree.holds_tensors(part) for name, part in parts)
    return has_model and any(
        _is_side_data(tree, part) and (tree.holds_tensors(part[1]) or _is_optimizer(tree, part[1]))
        for part in parts
    )


def _is_optimizer(tree: Tree, value: Any) -> bool:
    return {"state", "param_groups"} <= {name for name, _ in tree.parts(value)}


def _is_state_dict(tree: Tree, value: Any) -> bool:
    """Whether this is a whole model's table, rather than one level of a tree of weights."""
    names = (name for name, _ in tree.parts(value))
    return tree.is_module(value) or any(name == _VERSIONS or "." in name[:256] for name in names)


def _is_scalar(value: Any) -> bool:
    """Whether this is a loss or a step count, say."""
    return isinstance(value, Object) and value.args[2:3] == ((),)
