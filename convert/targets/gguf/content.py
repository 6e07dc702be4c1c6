"""What goes into a GGUF file, and the tensor types that llama.cpp needs."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from ....format.dtypes import F32, DType
from ....format.gguf.codes import ValueType
from ....models.jsonfiles import parse_json_object
from ....models.malformed import raising_if_malformed
from ...quantizing.mixes import FILE_TYPE_KEY
from ...source import Source
from ...tensors import Tensor

QUANTIZATION_KEY = "general.quantization_version"

Fields = dict[str, tuple[Any, ValueType]]


class RefusalError(Exception):
    """GGUF cannot hold the model, or llama.cpp would run it wrongly."""


def json_asset(source: Source, name: str) -> dict[str, Any]:
    """Parse an asset; one that is absent is empty."""
    return parse_json_object(source.assets.get(name, b"{}"), source.path, name)


well_formed = partial(raising_if_malformed, RefusalError)


def type_fields(tensors: Iterable[Tensor]) -> Fields:
    """Announce the type that most of the matrices have."""
    import gguf

    counts: Counter[DType] = Counter(tensor.dtype for tensor in tensors if len(tensor.shape) > 1)
    narrow = [dtype for dtype, _ in counts.most_common() if dtype != F32]
    name = narrow[0].name.upper() if narrow else ""
    known = gguf.LlamaFileType.__members__
    labels = (f"MOSTLY_{name}", f"MOSTLY_{name}_M") if narrow else ("ALL_F32",)
    file_type = next((known[label] for label in labels if label in known), known["GUESSED"])
    return {
        FILE_TYPE_KEY: (int(file_type), "u32"),
        QUANTIZATION_KEY: (gguf.GGML_QUANT_VERSION, "u32"),
    }
