"""Taking out of tensors' names what wrappers such as DataParallel or torch.compile put in."""

from dataclasses import replace

from ...format.errors import FormatError, printable
from ...models.binding import naming_of
from ...models.naming import plain_name
from ..tensors import Source


def unwrap(source: Source) -> tuple[Source, list[str]]:
    """Give the model under its plain names, and a notice if any changed."""
    is_known = naming_of(source.tensors, source.assets, source.metadata) is not None
    originals: dict[str, str] = {}
    for name in source.tensors:
        first = originals.setdefault(plain_name(name, inner_modules=is_known), name)
        if source.tensors[first] != source.tensors[name]:
            raise FormatError(
                f"{source.path}: '{first}' and '{name}' are one tensor under different wrappers; "
                "choose one model with --key"
            )
    changed = [(old, new) for new, old in originals.items() if old != new]
    if not changed:
        return source, []
    old, new = map(printable, changed[0])
    tensors = {new: source.tensors[old] for new, old in originals.items()}
    notice = f"took the wrappers out of {len(changed)} names: '{old}' is now '{new}'"
    return replace(source, tensors=tensors), [notice]
