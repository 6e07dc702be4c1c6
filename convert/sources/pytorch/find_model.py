"""Finding the model among the parts of a checkpoint."""

import re
from dataclasses import dataclass, field
from typing import Any

from ....format.wording import listed, with_count
from ..keys import EVERYTHING
from ..limits import MAX_NESTING
from .tree import Part, Tree
from .unpickling import Object

_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state")
_LIKELY_MODEL_KEYS = (*_MODEL_KEYS, "net", "network", "weights", "params")
_TRAINING_STATE = re.compile(
    r"(.*[_.-])?(optim(i[sz]er)?s?|opt|(lr_?)?schedulers?|(grad|loss|amp)_?scaler|rng|random_state"
    r"|callbacks|loops|hyper_parameters|hparams|args)([_-].*|[A-Z0-9])?"
)
_AVERAGED_COPY = re.compile(r"(.*[_.-])?(ema|swa)([_.-].*)?", re.IGNORECASE)
_LONGEST_ROLE = 64  # a longer name says nothing, and would make these patterns slow
_MOST_REPORTED = 24
_VERSIONS = "_metadata"  # an attribute of what state_dict() returns
_UNNAMED = "tensor"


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
    """Give the model's path, and its parts."""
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
    """Give the one part that is the model, or None if they make it up together.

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
