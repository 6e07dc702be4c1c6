"""A Llama or Mistral, under Hugging Face's names or Meta's, as GGUF's llama architecture."""

import re
from typing import TYPE_CHECKING

from ....format.dtypes import BF16, F16, F32
from ....models.meta import has_meta_names, is_rotary_table
from ....models.tokenizers.to_gguf import tokenizer_fields
from ...arrays.rotary import interleave_rows
from ...quantizing.retyping import unrounded_f32
from ...sources.gguf.codes import NUMBERS
from ...tensors import Source, Tensor
from .content import (
    OTHER_CONVERTER,
    Content,
    Fields,
    RefusalError,
    type_fields,
    without_foreign_packing,
)
from .rope import add_rope
from .settings import Settings, llama_config, read_settings

if TYPE_CHECKING:
    from gguf import GGUFWriter

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_ROTATED = re.compile(r"blk\.[0-9]+\.attn_[qk]\.(weight|bias)")


def llama_content(source: Source) -> Content:
    import gguf

    notices: list[str] = []
    config = llama_config(source, notices)
    settings = read_settings(config, notices)
    tensors = _renamed(source, settings)
    _settle_head(tensors, tied=bool(config.get("tie_word_embeddings")))
    tensors = without_foreign_packing(_checked(tensors, settings), notices)
    if not has_meta_names(source.tensors):
        for name in filter(_ROTATED.fullmatch, tensors):
            heads = tensors[name].shape[0] // settings.head_width
            tensors[name] = interleave_rows(tensors[name], heads)

    # The package's writer knows each key's name and type. It only collects them here.
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA])
    _add_settings(writer, settings)
    tensors = add_rope(writer, config, settings) | tensors
    vocabulary, differences = tokenizer_fields(
        source.assets, source.metadata, config, settings.vocabulary, source.path
    )
    fields = _collected(writer) | vocabulary | type_fields(tensors.values())
    return Content(fields, tensors, notices + differences)


def _renamed(source: Source, settings: Settings) -> dict[str, Tensor]:
    import gguf

    if settings.layers > len(source.tensors):
        raise RefusalError(
            f"{len(source.tensors)} tensors cannot make {settings.layers} layers; "
            "convert the whole checkpoint, with its own config.json"
        )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.layers)
    tensors = {}
    for name, tensor in source.tensors.items():
        if is_rotary_table(name) or name.endswith("rotary_emb.inv_freq"):
            continue  # llama.cpp computes these, and fails on a tensor that it has no use for
        suffixes = (".weight", ".bias")
        new = names.get_name(name, suffixes) or names.get_name(f"model.{name}", suffixes)
        if new is None or new in tensors:
            raise _foreign(name, settings)
        tensors[new] = tensor
    return tensors


def _foreign(name: str, settings: Settings) -> RefusalError:
    return RefusalError(
        f"tensor '{name}' has no place in a Llama of {settings.layers} layers; {OTHER_CONVERTER}"
    )


def _settle_head(tensors: dict[str, Tensor], *, tied: bool) -> None:
    """Without a head, llama.cpp multiplies by the embedding."""
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])  # a tie can be saved under either name
    if not tied and _HEAD not in tensors:
        raise RefusalError(
            "it has no output head, and its config does not tie one to the embedding; "
            "convert the whole language model"
        )
    if _HEAD in tensors and tensors[_HEAD] == tensors.get(_EMBEDDING):
        del tensors[_HEAD]


def _shapes(settings: Settings) -> dict[str, tuple[int, ...]]:
    """Give every tensor that llama.cpp accepts, in the order of a forward pass."""
    width, inner = settings.width, settings.feed_forward
    queries, keys = settings.heads * settings.head_width, settings.kv_heads * settings.head_width
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {_EMBEDDING: (settings.vocabulary, width)}
    for number in range(settings.layers):
        for module, shape in layer.items():
            shapes[f"blk.{number}.{module}.weight"] = shape
            if len(shape) == 2:
                shapes[f"blk.{number}.{module}.bias"] = shape[:1]
    return shapes | {"output_norm.weight": (width,), _HEAD: shapes[_EMBEDDING]}


def _checked(tensors: dict[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    shapes = _shapes(settings)
    if stray := next((name for name in tensors if name not in shapes), None):
        raise _foreign(stray, settings)
    checked = {}
    for name, shape in shapes.items():
        tensor = tensors.get(name)
        if tensor is None:
            if name == _HEAD or name.endswith(".bias"):
                continue
            raise RefusalError(f"it has nothing for '{name}'; convert the whole checkpoint")
        if tensor.model_shape != shape:
            raise RefusalError(
                f"'{name}' has shape {tensor.model_shape} where the config implies {shape}; "
                "convert the checkpoint with its own config"
            )
        checked[name] = _runnable(name, tensor)
    return checked


def _runnable(name: str, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    if dtype.is_plain and not dtype.is_float:
        raise RefusalError(f"'{name}' is {dtype}, not floating point; start from the float model")
    is_multipliable = dtype.is_quantized or dtype in (F32, F16, BF16)
    # llama.cpp aborts on a norm or bias that is not f32.
    return tensor if is_multipliable and len(tensor.shape) == 2 else unrounded_f32(tensor)


def _add_settings(writer: "GGUFWriter", settings: Settings) -> None:
    writer.add_vocab_size(settings.vocabulary)
    writer.add_context_length(settings.context)
    writer.add_embedding_length(settings.width)
    writer.add_block_count(settings.layers)
    writer.add_feed_forward_length(settings.feed_forward)
    writer.add_head_count(settings.heads)
    writer.add_head_count_kv(settings.kv_heads)
    writer.add_key_length(settings.head_width)
    writer.add_value_length(settings.head_width)
    writer.add_layer_norm_rms_eps(settings.epsilon)


def _collected(writer: "GGUFWriter") -> Fields:
    import gguf

    fields: Fields = {}
    for key, field in writer.kv_data[0].items():
        is_array = field.type is gguf.GGUFValueType.ARRAY
        code = gguf.GGUFValueType.get_type(field.value[0]) if is_array else field.type
        name = "string" if code is gguf.GGUFValueType.STRING else NUMBERS[code][0]
        fields[key] = field.value, f"{name}[]" if is_array else name
    return fields
