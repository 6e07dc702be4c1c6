"""Taking out of tensors' names what wrappers such as DataParallel or torch.compile put in."""

from dataclasses import replace

from ...format.errors import FormatError
from ...models.naming import plain_name
from ..source import Source


def unwrap(source: Source) -> Source:
    """Return the model under its plain names."""
    is_known = source.naming is not None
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
        return source
    old, new = changed[0]
    tensors = {new: source.tensors[old] for new, old in originals.items()}
    source.notices.tell(f"took the wrappers out of {len(changed)} names: '{old}' is now '{new}'")
    origins = {new: [old] for new, old in originals.items()}
    return replace(source, tensors=tensors, origins=origins)
