"""Exporting a model of a known family, under Hugging Face's names or Meta's, for llama.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ....format.dtypes import F32
from ....format.wording import listed
from ....models.binding import Binding
from ....models.generation import generation_fields, generation_settings
from ....models.gguf_metadata import gguf_metadata
from ....models.naming import gguf_naming
from ....models.roles import Role, Slot
from ....models.sentence import sentence_keys, sentence_settings
from ....models.tokenizers.files import TokenizerFiles
from ....models.tokenizers.to_gguf import tokenizer_fields
from ...arrays.lazy import Constant
from ...source import Source
from ...steps.translating import translated
from ...tensors import Tensor
from .content import Fields, RefusalError, type_fields
from .fidelity import check_config, check_sentence_modules, within_window

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_VALUE_TYPES = {bool: "bool", int: "u32", float: "f32", str: "string"}
_ITEM_TYPES = _VALUE_TYPES | {int: "i32"}  # in lists


def export(source: Source) -> tuple[Source, Fields]:
    binding, caution = source.binding, source.notices.caution
    spec = within_window(binding.spec, source.notices)
    caution(*binding.notices)
    arranged = _with_llamas_head(translated(source, gguf_naming(spec.family)))
    metadata, divisors = gguf_metadata(spec)
    tensors = {name: Tensor(F32, Constant.of(np.array(divisors[name], "f4"))) for name in divisors}
    model = replace(arranged, tensors=tensors | arranged.tensors)
    caution(*check_config(spec, metadata, model.shapes, divisors))
    tokenizer = tokenizer_fields(
        source.assets, source.metadata, _tokenizer_config(binding), spec.vocabulary, source.path
    )
    fields = _typed(metadata) | tokenizer.fields | type_fields(model.tensors.values())
    if spec.pooling or not spec.family.causal:
        options = TokenizerFiles(source.assets, source.path).kept_options()
        stated = sentence_settings(source.assets, options, spec.context, source.path)
        fields |= _typed(sentence_keys(source.assets, stated, source.path))
        caution(*check_sentence_modules(source, spec, stated))
    else:
        decoding = generation_settings(source.assets, source.metadata, source.path)
        sampling, unapplied = generation_fields(decoding, spec.context)
        fields |= sampling
        if unapplied:
            caution(f"llama.cpp does not apply the model's {listed(unapplied)}")
    source.notices.tell(*tokenizer.notices)
    caution(*tokenizer.differences)
    fixed = frozenset(filter(model.roles.needs_f32_in_gguf, model.tensors))
    return replace(model, fixed=fixed), fields


def _with_llamas_head(source: Source) -> Source:
    """Without a head, llama.cpp multiplies by the embedding, in most families."""
    spec = source.binding.spec
    tensors, names = dict(source.tensors), dict(source.binding.names)
    rule, is_tied = spec.family.gguf.head, tensors.get(_HEAD) == tensors[_EMBEDDING]
    if rule == "required":
        tensors.setdefault(_HEAD, tensors[_EMBEDDING])
        names[Slot(Role.HEAD)] = _HEAD
    elif is_tied or (rule == "never" and _HEAD in tensors):
        if not (is_tied or spec.tied_head):
            raise RefusalError(
                f"llama.cpp ties the head of a {spec.family} to its embedding, and "
                "'tie_word_embeddings' is false; export to another format"
            )
        if not is_tied:
            source.notices.tell(
                "the stored head is left out: config.json and llama.cpp tie it to the embedding"
            )
        del tensors[_HEAD], names[Slot(Role.HEAD)]
        spec = replace(spec, tied_head=True)
    bound = replace(source.binding, spec=spec, names=names)
    return replace(source, tensors=tensors, bound=bound)


def _tokenizer_config(binding: Binding) -> Mapping[str, Any]:
    if binding.naming.kind != "meta":
        return binding.config
    # The tokenizer's own file knows the special ids, which were only assumed for params.json.
    return {key: value for key, value in binding.config.items() if not key.endswith("_token_id")}


def _typed(metadata: Mapping[str, Any]) -> Fields:
    def kind(value: Any) -> str:
        is_list = isinstance(value, list)
        return f"{_ITEM_TYPES[type(value[0])]}[]" if is_list else _VALUE_TYPES[type(value)]

    return {key: (value, kind(value)) for key, value in metadata.items()}
