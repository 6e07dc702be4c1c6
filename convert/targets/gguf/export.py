"""Exporting a model of a known family, under Hugging Face's names or Meta's, for llama.cpp."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ....format.dtypes import BF16, F16, F32
from ....format.wording import listed
from ....models.binding import Binding
from ....models.generation import generation_fields, generation_settings
from ....models.gguf_metadata import gguf_from_settings
from ....models.naming import gguf_naming
from ....models.roles import EXPERTS, KEPT_IN_F32, Slot
from ....models.sentence import sentence_keys, sentence_settings
from ....models.settings import Settings
from ....models.tokenizers.files import TokenizerFiles
from ....models.tokenizers.to_gguf import tokenizer_fields
from ...arrays.lazy import Constant
from ...quantizing.retyping import unrounded_f32
from ...steps.translating import recognise_source, translated
from ...tensors import Source, Tensor
from .content import Content, Fields, RefusalError, type_fields, without_foreign_packing
from .fidelity import check_sentence_modules, check_settings, within_window

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_VALUE_TYPES = {bool: "bool", int: "u32", float: "f32", str: "string"}


def export_content(source: Source) -> Content:
    binding = recognise_source(source)
    settings, differences = within_window(binding.settings)
    differences += binding.notices
    notices: list[str] = []
    metadata, divisors = gguf_from_settings(settings)
    tensors = {name: Tensor(F32, Constant.of(np.array(divisors[name], "f4"))) for name in divisors}
    tensors |= _weights(source, binding, notices)
    notices += _settle_head(tensors, settings)

    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    differences += check_settings(settings, metadata, shapes, divisors)
    tokenizer = tokenizer_fields(
        source.assets, source.metadata, _tokenizer_config(binding), settings.vocabulary, source.path
    )
    fields = _typed(metadata) | tokenizer.fields | type_fields(tensors.values())
    if settings.pooling or not settings.family.causal:
        options = TokenizerFiles(source.assets, source.path).kept_options()
        stated = sentence_settings(source.assets, options, settings.context, source.path)
        fields |= _typed(sentence_keys(source.assets, stated, source.path))
        differences += check_sentence_modules(source, settings, stated)
    else:
        decoding = generation_settings(source.assets, source.metadata, source.path)
        sampling, unapplied = generation_fields(decoding, settings.context)
        fields |= sampling
        if unapplied:
            differences.append(f"llama.cpp does not apply the model's {listed(unapplied)}")
    notices += tokenizer.notices
    return Content(fields, tensors, notices, differences + tokenizer.differences)


def _weights(source: Source, binding: Binding, notices: list[str]) -> dict[str, Tensor]:
    _check_expert_types(source, binding)
    tensors = {name: _runnable(slot, source.tensors[name]) for slot, name in binding.names.items()}
    tensors = translated(tensors, binding, gguf_naming(binding.settings.family))
    return without_foreign_packing(tensors, notices)


def _check_expert_types(source: Source, binding: Binding) -> None:
    for slot, name in binding.names.items():
        if slot.role in EXPERTS and slot.expert:
            first = binding.names[slot._replace(expert=0)]
            if source.tensors[name].dtype != source.tensors[first].dtype:
                raise RefusalError(
                    f"'{name}' is {source.tensors[name].dtype} but '{first}' is "
                    f"{source.tensors[first].dtype}, and GGUF holds them in one tensor; give all "
                    "the experts of a layer one type"
                )


def _runnable(slot: Slot, tensor: Tensor) -> Tensor:
    """llama.cpp aborts on a norm or a bias that is not f32."""
    is_multipliable = tensor.dtype.is_quantized or tensor.dtype in (F32, F16, BF16)
    is_multiplied = not slot.bias and slot.role not in KEPT_IN_F32
    return tensor if is_multiplied and is_multipliable else unrounded_f32(tensor)


def _settle_head(tensors: dict[str, Tensor], settings: Settings) -> list[str]:
    """Without a head, llama.cpp multiplies by the embedding, in most families."""
    form = settings.family.gguf
    if form.needs_head:
        tensors.setdefault(_HEAD, tensors[_EMBEDDING])
    elif tensors.get(_HEAD) == tensors[_EMBEDDING]:
        del tensors[_HEAD]
    elif _HEAD in tensors and not form.takes_head:
        if not settings.tied_head:
            raise RefusalError(
                f"llama.cpp ties the head of a {settings.family} to its embedding, and "
                "'tie_word_embeddings' is false; export to another format"
            )
        del tensors[_HEAD]
        return ["the stored head is left out: config.json and llama.cpp tie it to the embedding"]
    return []


def _tokenizer_config(binding: Binding) -> Mapping[str, Any]:
    if binding.naming.kind != "meta":
        return binding.config
    # The tokenizer's own file knows the special ids, which were only assumed for params.json.
    return {key: value for key, value in binding.config.items() if not key.endswith("_token_id")}


def _typed(metadata: Mapping[str, Any]) -> Fields:
    return {key: (value, _VALUE_TYPES[type(value)]) for key, value in metadata.items()}
