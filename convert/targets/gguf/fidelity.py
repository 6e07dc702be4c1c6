"""Whether llama.cpp will run the model that was given. It fixes some settings by itself."""

from collections.abc import Mapping, Sequence

from ....models.differences import differences
from ....models.family import Json, Shapes
from ....models.gguf_metadata import spec_from_gguf
from ....models.ops.attention import WINDOW_KEY, Attention, window_caveat
from ....models.ops.feed_forward import activation_of
from ....models.sentence import SentenceSettings, sentence_modules
from ....models.spec import ModelSpec
from ...source import Notices, Source
from .content import RefusalError

_REMEDY = "export to another format"
_GELUS = {"gelu", "gelu_tanh"}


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
    given: ModelSpec, metadata: Json, shapes: Shapes, divisors: Mapping[str, Sequence[float]]
) -> list[str]:
    """Read the file's metadata as llama.cpp will. Return the differences that are bounded."""
    family, config = given.family, given.config
    heads, head_width = config.count("num_attention_heads"), config.count("head_dim")
    if not family.gguf.free_head_width and heads * head_width != given.width:
        raise RefusalError(
            f"llama.cpp needs the heads of a {family} to be as wide together as the model, "
            f"and 'head_dim' is {head_width}; {_REMEDY}"
        )
    run = spec_from_gguf(metadata, shapes, divisors.__getitem__, family)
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
    # The caveat covers which layers slide, unless that also decides which RoPE they get.
    if unequal and (len(given.ropes) < 2 or config.layer_types == run.config.layer_types):
        excused += ["sliding_window", "layer_types"]
    run = ModelSpec.of(run.config.changed(**{key: config.table.get(key) for key in excused}))
    if changed := differences(given, run):
        raise RefusalError(f"llama.cpp would run {', '.join(changed)}; {_REMEDY}")
    return caveats


def _long_rope_caveats(given: ModelSpec) -> list[str]:
    return [
        "llama.cpp chooses LongRoPE's factors by the size of its context, not by the text's "
        f"length; for short texts, run it with -c {rope.original_context} or less"
        for rope in given.ropes
        if rope.short_divisors != rope.long_divisors
    ]


def check_sentence_modules(source: Source, spec: ModelSpec, stated: SentenceSettings) -> list[str]:
    """llama.cpp pools an embedding model's output, and normalises it unless told otherwise."""
    modules = sentence_modules(source.assets, source.path)
    after = dict(modules.after) if modules else {}
    if others := [f"{kind} ({folder})" for kind, folder in after.items() if kind != "Normalize"]:
        raise RefusalError(f"llama.cpp would leave out its module {others[0]:.200}; {_REMEDY}")
    found = []
    if not spec.pooling:
        found.append("does not say how to pool its tokens; give llama.cpp --pooling")
    elif not after:
        found.append("does not normalise its vectors; give llama.cpp --embd-normalize -1")
    if stated.default_prompt:
        found.append(f"puts {stated.default_prompt!r:.80} before each text; do that for llama.cpp")
    if modules and not modules.include_prompt and any(stated.prompts.values()):
        found.append("leaves the prompt out when it pools, and llama.cpp does not")
    if stated.truncate_dim:
        found.append(f"keeps the first {stated.truncate_dim} values of a vector; cut llama.cpp's")
    if stated.max_seq_length < spec.context:
        side, length = stated.truncation_side, stated.max_seq_length
        found.append(f"cuts texts to {length} tokens at the {side}; cut them for llama.cpp")
    if stated.do_lower_case:
        found.append("lowercases each text; do that for llama.cpp")
    return [f"the model {what}" for what in found]
