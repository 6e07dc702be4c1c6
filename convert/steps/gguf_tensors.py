"""Bringing the tensors of early and of unusual GGUF files into the usual arrangement."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...format.boxes import Box
from ...format.dtypes import BF16, F32, Array
from ...format.errors import FormatError
from ...format.inputs import Region
from ...format.wording import counted
from ...models.binding import has_gguf_names
from ..arrays.inputs import Reader
from ..arrays.lazy import Derived, LazyArray
from ..arrays.views import Stacked
from ..retyping import cast, computed
from ..source import Source
from ..tensors import Tensor

# Until April 2024, each of a mixture's experts was a tensor of its own.
_ONE_EXPERT = re.compile(r"(blk\.[0-9]+\.ffn_(?:gate|up|down))\.([0-9]{1,6})\.weight")


def apply_gguf_scales(source: Source) -> Source:
    """FP8 and NVFP4 files have a `.scale` beside each matrix, or one for each of its experts."""
    if not has_gguf_names(source.tensors, source.metadata):
        return source
    tensors, count = dict(source.tensors), 0
    for name, weight in source.tensors.items():
        module = name.removesuffix(".weight")
        scale = tensors.get(f"{module}.scale") if module != name else None
        if scale and scale.shape in ((1,), weight.shape[:-2]):
            scaled = _Scaled(cast(weight, F32).array, cast(scale, F32).array)
            tensors[name], count = computed(scaled, BF16), count + 1
            del tensors[f"{module}.scale"]
            tensors.pop(f"{module}.input_scale", None)  # for engines that quantise activations
    if count:
        source.notices.tell(f"applied the scales of {counted(count, 'weight')}")
    return replace(source, tensors=tensors)


@dataclass(frozen=True)
class _Scaled(Derived):
    scales: LazyArray  # (1,) or (experts,)

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.scales.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        wanted = box[0] if self.scales.shape[0] > 1 else slice(0, 1)
        out *= self.scales.read((wanted,), reader).reshape(-1, *[1] * (out.ndim - 1))


def stack_gguf_experts(source: Source) -> Source:
    """llama.cpp no longer loads experts that are stored apart."""
    if not has_gguf_names(source.tensors, source.metadata):
        return source
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    tensors = {}
    for name, tensor in source.tensors.items():
        if expert := _ONE_EXPERT.fullmatch(name):
            name = f"{expert[1]}_exps.weight"
            stacks[name][int(expert[2])] = tensor
        tensors[name] = tensor
    for name, found in stacks.items():
        experts = [found[number] for number in range(len(found)) if number in found]
        if len(experts) < len(found) or len({expert.shape for expert in experts}) > 1:
            raise FormatError(f"{source.path}: the experts of '{name}' are not all there or alike")
        if len({expert.dtype for expert in experts}) > 1:
            experts = [cast(expert, F32) for expert in experts]
        arrays = tuple(expert.array for expert in experts)
        tensors[name] = replace(experts[0], array=Stacked(arrays[0], arrays))
    return replace(source, tensors=tensors)
