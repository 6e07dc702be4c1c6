"""Writing GGUF: a model that came from it as it was, or one of a known family, for llama.cpp."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ....format.dtypes import BF16, F16, F32
from ....format.errors import FormatError
from ....format.gguf.codes import TYPES_ASSET
from ....format.lazy import needs_extra
from ...quantizing.mixes import FILE_TYPE_KEY, FILE_TYPES
from ...retyping import as_floats, cast
from ...source import Source
from ..output_plan import OutputPlan, Planner, Request
from .content import Fields, RefusalError, type_fields
from .export import export
from .file import plan_file
from .labels import labelled
from .reexport import first_types, reexport


def arrange(source: Source, request: Request) -> tuple[Source, Planner]:
    with needs_extra("gguf"):
        import gguf  # noqa: F401 (the modules below import it where they use it)
    is_copy = TYPES_ASSET in source.assets
    with _refusing(source):
        arranged, fields = reexport(source) if is_copy else export(source)
        fields = labelled(fields, arranged, request, is_copy=is_copy)
        first = first_types(source) if is_copy else {}
    tensors = dict(arranged.tensors)
    for name, tensor in tensors.items():
        is_odd_float = not is_copy and tensor.dtype.is_plain and tensor.dtype not in (F16, BF16)
        if name in arranged.fixed or is_odd_float:
            tensors[name] = cast(tensor, F32)
    return replace(arranged, tensors=tensors), partial(_plan, fields, first)


def _plan(fields: Fields, first: dict[str, str], source: Source, request: Request) -> OutputPlan:
    """`first` has the types that a model which came from GGUF had there."""
    foreign = {
        name: as_floats(tensor)
        for name, tensor in source.tensors.items()
        if tensor.dtype.has_multiplier or tensor.transposed
    }
    if foreign:
        source.notices.tell(
            f"GGUF has no intgemm or transposed types, so {len(foreign)} tensors are dequantised "
            "to f32; --dtype q8_0 gives a smaller file"
        )
    tensors, announced = source.tensors | foreign, {}
    if any(first.get(name) != tensor.dtype.name for name, tensor in tensors.items()):
        announced = type_fields(tensors.values())
    if request.file_type:
        announced[FILE_TYPE_KEY] = FILE_TYPES[request.file_type], "u32"
    announced = {key: field for key, field in announced.items() if key not in request.metadata}
    with _refusing(source):
        return plan_file(fields | announced, tensors, request, source.notices)


@contextmanager
def _refusing(source: Source) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise FormatError(f"{source.path}: cannot export to GGUF: {error}") from None
