"""Writing GGUF: a model that came from it as it was, or one of a known family, for llama.cpp."""

from dataclasses import replace

from ....format.errors import FormatError
from ....format.gguf.codes import TYPES_ASSET
from ....format.lazy import needs_extra
from ...tensors import Source
from ..output_plan import OutputPlan, Request
from .content import RefusalError
from .export import export_content
from .file import plan_file
from .labels import final_fields
from .reexport import reexport_content


def plan(source: Source, request: Request) -> OutputPlan:
    with needs_extra("gguf"):
        import gguf  # noqa: F401 (the modules below import it where they use it)
    describe = reexport_content if TYPES_ASSET in source.assets else export_content
    try:
        content = describe(source)
        fields, renamed = final_fields(content, request)
        planned = plan_file(replace(content, fields=fields), request)
        return replace(planned, differences=content.differences + renamed)
    except RefusalError as error:
        raise FormatError(f"{source.path}: cannot export to GGUF: {error}") from None
