"""Taking the language model out of a checkpoint that holds more, such as an image encoder."""

from collections import Counter
from dataclasses import replace

from ...format.wording import with_count
from ...models.binding import has_gguf_names, other_part, stated_family
from ..source import Source


def text_model(source: Source) -> Source:
    family = stated_family(source.assets)
    if family is None or has_gguf_names(source.tensors, source.metadata):
        return source
    parts = {name: other_part(name, family) for name in source.tensors}
    counts = Counter(filter(None, parts.values()))
    return replace(
        source,
        tensors={name: tensor for name, tensor in source.tensors.items() if not parts[name]},
        left_out=source.left_out + [with_count(part, count) for part, count in counts.items()],
    )
