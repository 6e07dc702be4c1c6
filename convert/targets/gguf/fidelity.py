"""Whether llama.cpp will run the model that was given. It fixes some settings by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....models.differences import differences
from ....models.gguf_metadata import settings_from_gguf
from ....models.sentence import SentenceSettings, sentence_modules
from ....models.settings import Settings
from ...tensors import Source
from .content import RefusalError

_REMEDY = "export to another format"
_GELUS = {"gelu", "gelu_tanh"}


def within_window(settings: Settings) -> tuple[Settings, list[str]]:
    """Where the architecture has no windows, end the context before they would matter."""
    form, window = settings.family.gguf, next(filter(None, settings.windows), None)
    if form.window_period or form.ignores_window or not window or window >= settings.max_positions:
        return settings, []
    return replace(settings, context=window), [
        "llama.cpp has no sliding window for this architecture, so the context length is "
        f"written as {window}, up to which the two agree, and not {settings.context}"
    ]


def check_settings(
    given: Settings,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    divisors: Mapping[str, Sequence[float]],
) -> list[str]:
    """Read the file's settings as llama.cpp will. Return the differences that are bounded."""
    form = given.family.gguf
    if not form.free_head_width and given.heads * given.head_width != given.width:
        raise RefusalError(
            f"llama.cpp needs the heads of a {given.family} to be as wide together as the model, "
            f"and 'head_dim' is {given.head_width}; {_REMEDY}"
        )
    run = settings_from_gguf(metadata, shapes, divisors.__getitem__)
    notices = _window_notices(given, run) + _long_rope_notices(given)
    if form.window_period and all(run.windows):
        notices.append(
            "every layer has the sliding window, which some builds of llama.cpp abort on"
        )
    if {given.activation, run.activation} == _GELUS:
        notices.append(
            f"GGUF does not say which form of GELU a {given.family} uses, so the usual one stands "
            "in for this model's; the two differ by less than 0.001"
        )
        run = replace(run, activation=given.activation)
    # Mistral runs as Llama, and a head is the same whether it is stored or tied.
    run = replace(run, family=given.family, tied_head=given.tied_head)
    if run.ropes == given.ropes or len(set(given.ropes) - {None}) < 2:
        run = replace(run, windows=given.windows)  # unless they also choose each layer's RoPE
    if changed := differences(given, run):
        raise RefusalError(f"llama.cpp would run {', '.join(changed)}; {_REMEDY}")
    return notices


def _window_notices(given: Settings, run: Settings) -> list[str]:
    applied = (None,) * given.layers if given.family.gguf.ignores_window else run.windows
    pairs = zip(given.windows, applied, strict=True)
    unequal = (window for pair in pairs if pair[0] != pair[1] for window in pair if window)
    limit = min(unequal, default=given.context)
    if limit >= given.context:
        return []
    return [
        f"llama.cpp does not apply the sliding window as this model does, so the two agree only "
        f"up to {limit} tokens"
    ]


def _long_rope_notices(given: Settings) -> list[str]:
    rope = next(filter(None, given.ropes), None)
    if rope is None or rope.short_divisors == rope.long_divisors:
        return []
    return [
        "llama.cpp chooses LongRoPE's factors by the size of its context, not by the text's "
        f"length; for short texts, run it with -c {rope.original_context} or less"
    ]


def check_sentence_modules(
    source: Source, settings: Settings, stated: SentenceSettings
) -> list[str]:
    """llama.cpp pools an embedding model's output, and normalises it unless told otherwise."""
    modules = sentence_modules(source.assets, source.path)
    after = dict(modules.after) if modules else {}
    if others := [f"{kind} ({folder})" for kind, folder in after.items() if kind != "Normalize"]:
        raise RefusalError(f"llama.cpp would leave out its module {others[0]:.200}; {_REMEDY}")
    found = []
    if not settings.pooling:
        found.append("does not say how to pool its tokens; give llama.cpp --pooling")
    elif not after:
        found.append("does not normalise its vectors; give llama.cpp --embd-normalize -1")
    if stated.default_prompt:
        found.append(f"puts {stated.default_prompt!r:.80} before each text; do that for llama.cpp")
    if modules and not modules.include_prompt and any(stated.prompts.values()):
        found.append("leaves the prompt out when it pools, and llama.cpp does not")
    if stated.truncate_dim:
        found.append(f"keeps the first {stated.truncate_dim} values of a vector; cut llama.cpp's")
    if stated.max_seq_length < settings.context:
        side, length = stated.truncation_side, stated.max_seq_length
        found.append(f"cuts texts to {length} tokens at the {side}; cut them for llama.cpp")
    if stated.do_lower_case:
        found.append("lowercases each text; do that for llama.cpp")
    return [f"the model {what}" for what in found]
