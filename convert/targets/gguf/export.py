"""Exporting a model of a known family, under Hugging Face's names or Meta's, for llama.cpp."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....format.dtypes import F32
from ....format.errors import listed
from ....models.binding import Binding
from ....models.differences import differences
from ....models.family import Json, Shapes
from ....models.generation import generation_fields, generation_settings
from ....models.gguf_metadata import gguf_metadata, spec_from_gguf
from ....models.naming import gguf_naming
from ....models.ops.attention import WINDOW_KEY, Attention, window_caveat
from ....models.ops.feed_forward import activation_of
from ....models.roles import Role, Slot
from ....models.sentence import is_sentence_model
from ....models.spec import ModelSpec
from ....models.tokenizers.to_gguf import tokenizer_fields
from ...arrays.lazy import Constant
from ...source import Notices, Source
from ...steps.translating import translated
from ...tensors import Tensor
from .file import Fields, RefusalError, type_fields
from .sentence import check_classifier, sentence_model

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_VALUE_TYPES = {bool: "bool", int: "u32", float: "f32", str: "string"}
_ITEM_TYPES = _VALUE_TYPES | {int: "i32"}  # in lists
_U64_LISTS = (".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")

_REMEDY = "export to another format"
_GELUS = {"gelu", "gelu_tanh"}


def export(source: Source) -> tuple[Source, Fields]:
    binding, caution = source.binding, source.notices.caution
    spec = within_window(binding.spec, source.notices)
    caution(*binding.notices)
    check_classifier(spec)
    arranged = _with_llamas_head(translated(source, gguf_naming(spec.family)))
    metadata, vectors = gguf_metadata(spec)
    tensors = {name: Tensor(F32, Constant.of(np.array(vectors[name], "f4"))) for name in vectors}
    model = replace(arranged, tensors=tensors | arranged.tensors)
    caution(*check_config(spec, metadata, model.shapes, vectors))
    tokenizer = tokenizer_fields(
        source.assets, source.metadata, _tokenizer_config(binding), spec.vocabulary, source.path
    )
    fields = _typed(metadata) | tokenizer.fields | type_fields(model.tensors.values())
    added: dict[str, Tensor] = {}
    if is_sentence_model(source.assets, source.metadata, spec, source.path):
        keys, added = sentence_model(source, spec, tokenizer.fields)
        fields |= _typed(keys)
    else:
        decoding = generation_settings(source.assets, source.metadata, source.path)
        sampling, unapplied = generation_fields(decoding, spec.context)
        fields |= sampling
        if unapplied:
            caution(f"llama.cpp does not apply the model's {listed(unapplied)}")
    source.notices.tell(*tokenizer.notices)
    caution(*tokenizer.differences)
    fixed = frozenset(filter(model.roles.needs_f32_in_gguf, model.tensors))
    return replace(model, tensors=model.tensors | added, fixed=fixed.union(added)), fields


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

    return {
        key: (value, "u64[]" if key.endswith(_U64_LISTS) else kind(value))
        for key, value in metadata.items()
    }


def _windows(spec: ModelSpec) -> list[int | None]:
    return [op.window for op in spec.ops(Attention).values()]


def within_window(spec: ModelSpec, notices: Notices) -> ModelSpec:
    """Where the file cannot state a window, end the context before it would matter."""
    window, architecture = next(filter(None, _windows(spec)), None), spec.family.gguf
    if not window or window >= spec.max_positions:
        return spec
    if architecture.window_period or WINDOW_KEY in architecture.write(spec.config):
        return spec
    notices.caution(
        "llama.cpp has no sliding window for this architecture, so the context length is "
        f"written as {window}, up to which the two agree, and not {spec.context}"
    )
    return ModelSpec.of(spec.config.changed(max_position_embeddings=window))


def check_config(
    given: ModelSpec, metadata: Json, shapes: Shapes, vectors: Mapping[str, Sequence[float]]
) -> list[str]:
    """Read the file's metadata as llama.cpp will. Return the differences that are bounded."""
    family, config = given.family, given.config
    heads, head_width = config.count("num_attention_heads"), config.count("head_dim")
    if not family.gguf.free_head_width and heads * head_width != given.width:
        raise RefusalError(
            f"llama.cpp needs the heads of a {family} to be as wide together as the model, "
            f"and 'head_dim' is {head_width}; {_REMEDY}"
        )
    run = spec_from_gguf(metadata, shapes, vectors.__getitem__, family)
    caveats = family.gguf.caveats(config) + _long_rope_caveats(given)
    pairs = zip(_windows(given), _windows(run), strict=False)
    unequal = [window for pair in pairs if pair[0] != pair[1] for window in pair if window]
    if (limit := min(unequal, default=given.context)) < given.context:
        caveats.append(window_caveat(limit))
    if family.gguf.window_period and all(_windows(run)):
        caveats.append(
            "every layer has the sliding window, which some builds of llama.cpp abort on"
        )

    excused = ["tie_word_embeddings"]  # a head is the same whether it is stored or tied
    if {activation_of(config), activation_of(run.config)} == _GELUS:
        caveats.append(
            f"GGUF does not say which form of GELU a {family} uses, so the usual one stands "
            "in for this model's; the two differ by less than 0.001"
        )
        excused.append("hidden_act")
    run = ModelSpec.of(run.config.changed(**{key: config.table.get(key) for key in excused}))
    if changed := differences(given, run, ignoring="window"):  # the caveat covers those
        raise RefusalError(f"llama.cpp would run {', '.join(changed)}; {_REMEDY}")
    return caveats


def _long_rope_caveats(given: ModelSpec) -> list[str]:
    return [
        "llama.cpp chooses LongRoPE's factors by the size of its context, not by the text's "
        f"length; for short texts, run it with -c {rope.original_context} or less"
        for rope in given.ropes
        if rope.short_divisors != rope.long_divisors
    ]
