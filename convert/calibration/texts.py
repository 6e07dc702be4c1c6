"""The tokens to calibrate on: the built-in text, the user's file, or the model's own."""

import json
import math
import os
import re
import tempfile
import textwrap
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import resources
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import native
from ...format.atomic import check_space, scratch_folder
from ...format.dtypes import Array
from ...format.errors import FormatError
from ...loader import load
from ...loader.packed import Floats
from ...models.tokenizers.chat_template import ChatTemplate
from ...models.tokenizers.loading import ModelTokenizer
from ...native import system
from ...native.runtime import SPAN
from ...runtime.network import Feed, Network
from ...runtime.state import State
from ...runtime.text import Text
from ..running.pipeline import Advance
from ..source import Source
from ..targets import container
from ..targets.destination import write_output
from ..targets.output_plan import Request
from .layerwise import Layerwise, OnRuntime, OnSentences, Windows

LEAST_TOKENS = 512
MOST_TOKENS = 32_768  # more bring the model hardly any closer
WINDOW = 512  # tokens, as llama-imatrix reads them
_MAX_FILE_BYTES, _READ_BYTES = 1 << 30, 1 << 20
_PASSAGES, _PASSAGE_CHARACTERS = 128, 4096  # all that is tokenised of a long file
_HELD_OUT_TOKENS = 1024
_HELD_OUT_SHARE = 8  # of a short text, one token in this many

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_PASSAGE_SENTENCES = (1, 2, 1, 4, 1, 8)
_LONGEST_PASSAGE = 1000  # characters
_QUERY_WORDS, _QUERY_CHARACTERS = 8, 60

OWN_TOKENS = 16_384
_CHAT_SHARE = 4  # one row in this many is a chat
_SEED = 0
_CACHE_BYTES = 1 << 30  # of keys and values, which limits the rows that are written together
_MOST_ROWS = 128
_UNWRITTEN = -1
_STAT_BLOCK_BYTES = 512

# Some chat templates state today's date, which would change the output's bytes from day to day.
_FIXED_DATE = "{% macro strftime_now(layout) %}14 Mar 2025{% endmacro %}"


class Texts(NamedTuple):
    calibration: Windows
    held_out: Windows


def can_tokenize(source: Source) -> bool:
    text = Text(source.assets, source.metadata, source.path)
    try:
        return text.has_tokenizer and bool(text.tokenize("a"))
    except FormatError:
        return False


def builtin_documents() -> list[dict[str, Any]]:
    content = resources.files(__package__).joinpath("builtin.toml").read_text("utf-8")
    documents: list[dict[str, Any]] = tomllib.loads(content)["document"]
    return documents


def builtin_text(model: Layerwise) -> Texts:
    """Each document is one window. Cutting them bounds the share of scripts that tokenise badly."""
    if isinstance(model, OnSentences):
        texts: tuple[list[str], list[str]] = [], []
        for document in builtin_documents():
            said = document.get("text") or "\n".join(map(_said, document["messages"]))
            texts[bool(document.get("held_out"))].extend(_passages(said))
        return Texts(*(_whole_texts(model, passages) for passages in texts))
    opening, length = _opening(model), min(WINDOW, model.longest_window)
    calibration, held_out, failures = list[Array](), list[Array](), 0
    template = _chat_template(model) if model.text.has_chat_template else None
    for document in builtin_documents():
        chat = None
        if "messages" in document and model.text.has_chat_template:
            chat = template and _render(template, document)
            failures += not chat
        text = chat or document.get("text") or _transcript(document["messages"])
        ids = model.text.tokenize(text, add_special_tokens=False)
        # A template writes the special tokens itself.
        window = np.array(ids if chat else [*opening, *ids], np.int64)[:length]
        _check_ids([window.max(initial=0)], model)
        if len(window):
            (held_out if document.get("held_out") else calibration).append(window)
    if failures:
        model.source.notices.tell(
            f"the chat template does not render {failures} of the built-in text's chats, so those "
            "are read as plain text"
        )
    return Texts(calibration, held_out)


def _passages(text: str) -> list[str]:
    """Cut a text into runs of sentences, both short and long, as an embedder is given them."""
    sentences, passages = filter(None, map(str.strip, _SENTENCE_END.split(text))), []
    for count in cycle(_PASSAGE_SENTENCES):
        if not (passage := " ".join(islice(sentences, count))):
            break
        passages += (
            textwrap.wrap(passage, _LONGEST_PASSAGE) if passage[_LONGEST_PASSAGE:] else [passage]
        )
    return passages


def _whole_texts(model: OnSentences, passages: list[str]) -> list[Array]:
    """Frame each passage as the model does, with each of its prompts in turn.

    A reranker's query is the start of the passage itself or, every other time, of another.
    """
    stated, text, windows = model.sentences.settings, model.sentences.text, []
    prompts = cycle(sorted({stated.default_prompt, *stated.prompts.values()}))
    for number, passage in enumerate(passages):
        if stated.ranks:
            asked = passages[number - len(passages) // 2 * (number % 2)]
            query = " ".join(asked.split()[:_QUERY_WORDS])[:_QUERY_CHARACTERS]
            tokens = next(text.pairs(query, [passage]))
        else:
            tokens = next(text.singles([passage], next(prompts)))
        if tokens.ids:
            windows.append(np.array(tokens.ids[: min(WINDOW, model.longest_window)], np.int64))
            _check_ids(tokens.ids, model)
    return windows


def _render(template: Callable[..., str], document: dict[str, Any]) -> str | None:
    """Put a chat through the model's template, if need be with the two usual roles only."""
    messages = document["messages"]
    tools = json.loads(document.get("tools", "null"))
    simple: list[dict[str, str]] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        before = f"{simple.pop()['content']}\n\n" if simple and simple[-1]["role"] == role else ""
        simple.append({"role": role, "content": before + _said(message)})
    calls = [call["function"]["name"] for m in messages for call in m.get("tool_calls", ())]
    for chat, offered in ((messages, tools), (simple, None)):
        with suppress(ValueError):  # which is also how a template refuses tools
            text = template(chat, tools=offered)
            if all(name in text for name in calls):  # a template may pass over calls in silence
                return text
    return None


def _chat_template(model: Layerwise) -> Callable[..., str] | None:
    own = ModelTokenizer(model.source.assets, model.source.metadata, model.label)
    try:
        template = ChatTemplate(_FIXED_DATE + own.chat_templates["default"], model.label)
    except (FormatError, KeyError):
        return None
    return partial(template.render, **own.named_tokens, add_generation_prompt=False)


def _said(message: dict[str, Any]) -> str:
    calls = (json.dumps(call["function"]) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *calls]))


def _transcript(messages: list[dict[str, Any]]) -> str:
    return "\n\n".join(f"{message['role'].title()}: {_said(message)}" for message in messages)


def read_text(path: Path, model: Layerwise) -> Texts:
    """Of a long file, take windows from all over it. The last ones are held out."""
    with path.open("rb") as file:
        # One read of the limit would reserve a gigabyte for the shortest file.
        reads = iter(partial(file.read, _READ_BYTES), b"")
        content = b"".join(islice(reads, _MAX_FILE_BYTES // _READ_BYTES + 1))
    if len(content) > _MAX_FILE_BYTES:
        raise FormatError(f"{path}: calibration text may have up to 1 GiB; give a part of it")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise FormatError(f"{path}: it holds NUL bytes, as UTF-16 does; save it as UTF-8")
    if len(text) > _PASSAGES * _PASSAGE_CHARACTERS:
        starts = np.linspace(0, len(text) - _PASSAGE_CHARACTERS, _PASSAGES, dtype=int)
        text = "\n\n".join(text[start : start + _PASSAGE_CHARACTERS] for start in starts)

    ids = np.array(model.text.tokenize(text.strip(), add_special_tokens=False), np.int64)
    if len(ids) < LEAST_TOKENS:
        raise FormatError(
            f"{path}: the text is too short to calibrate on: it has {len(ids)} tokens and needs "
            f"{LEAST_TOKENS}; give about {OWN_TOKENS:,}, or use --calibrate builtin"
        )
    if isinstance(model, OnSentences):
        passages = _passages(text)[:: math.ceil(len(ids) / MOST_TOKENS)]
        count = max(
            1, len(passages) // max(_HELD_OUT_SHARE, min(len(ids), MOST_TOKENS) // _HELD_OUT_TOKENS)
        )
        parts = passages[:-count] or passages, passages[-count:]
        return Texts(*(_whole_texts(model, part) for part in parts))
    opening = _opening(model)
    _check_ids([*opening, ids.max()], model)
    length = max(1, min(WINDOW, model.longest_window) - len(opening))

    def windows(part: Array) -> list[Array]:
        pieces = np.array_split(part, math.ceil(len(part) / length))
        return [np.concatenate([opening, piece]) for piece in pieces]

    held_out = min(_HELD_OUT_TOKENS, len(ids) // _HELD_OUT_SHARE)
    whole = windows(ids[:-held_out])
    kept = np.linspace(0, len(whole) - 1, min(len(whole), MOST_TOKENS // length), dtype=int)
    return Texts([whole[number] for number in kept], windows(ids[-held_out:]))


def write_text(model: OnRuntime, tokens: int) -> Texts:
    """Sample rows at temperature 1, each from a random first token or from a chat's opening."""
    length, random = min(SPAN, model.longest_window), np.random.default_rng(_SEED)
    held_out = math.ceil(_HELD_OUT_TOKENS / length)
    rows = np.full((math.ceil(tokens / length) + held_out, length), _UNWRITTEN)
    opening = _opening(model)
    known = model.vocabulary
    if model.text.has_tokenizer:
        known = min(known, model.text.tokenizer.get_vocab_size())
    rows[:, : len(opening)] = opening
    rows[:, len(opening)] = random.integers(known, size=len(rows))
    chat = _chat_opening(model)
    if 0 < len(chat) < length:
        rows[::_CHAT_SHARE] = np.pad(chat, (0, length - len(chat)), constant_values=_UNWRITTEN)
    _check_ids([rows.max()], model)

    # Every token needs every layer. Mapped from files, they and the cache take no private memory.
    pipeline, layout = model.pipeline, native.native_layout()
    with scratch_folder(pipeline.near) as folder:
        path, copy = folder / "copy", replace(model.source, tensors=dict(model.quick_tensors))
        write_output(path, container.plan(copy, Request(str(path), None, layout)), pipeline)
        with load(path, layout=layout) as mapped:
            network = model.network(mapped)
            together = _CACHE_BYTES // max(network.layout.first_page_bytes, 1)
            batches = np.array_split(rows, math.ceil(len(rows) / np.clip(together, 1, _MOST_ROWS)))
            with pipeline.progress("writing text", len(batches) * (length - 1)) as advance:
                for batch in batches:
                    _write_rows(model, network, batch, random, advance)
            del network  # Windows cannot delete a file that is still mapped
    return Texts(list(rows[:-held_out]), list(rows[-held_out:]))


def _write_rows(
    model: Layerwise,
    network: Network,
    rows: Array,
    random: np.random.Generator,
    advance: Advance,
) -> None:
    memory, used = (
        scratch_bytes(model.pipeline.near, len(rows) * network.layout.first_page_bytes),
        0,
    )

    def allocate(size: int, will_fill: bool) -> Array:
        nonlocal used
        return memory[used : (used := used + size)]

    states = [State(network.layout, allocate) for _ in rows]
    for position in range(1, rows.shape[1]):
        feeds = list(map(Feed, states, rows[:, position - 1, np.newaxis]))
        drawn = [_draw(logits[0], random.random()) for logits in network.step(feeds)]
        rows[:, position] = np.where(rows[:, position] == _UNWRITTEN, drawn, rows[:, position])
        advance(1)


def scratch_bytes(near: Path, size: int) -> Array:
    """Return zeros that lie in a nameless file beside `near`, and not in private memory.

    A write to a mapped hole on a full disk kills the process, so where the filesystem cannot
    reserve the blocks, private memory is used after all.
    """
    check_space(near, size)
    with tempfile.TemporaryFile(dir=near.parent) as file:
        try:
            system.preallocate(file.fileno(), size)
        except OSError as error:
            error.filename = str(near)
            raise
        blocks = getattr(os.fstat(file.fileno()), "st_blocks", None)  # Windows makes no holes
        if not size or (blocks is not None and blocks * _STAT_BLOCK_BYTES < size):
            return np.zeros(size, np.uint8)
        return np.asarray(np.memmap(file, np.uint8, "r+", shape=size))


def _draw(logits: Floats, uniform: float) -> int:
    totals = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
    return int(np.searchsorted(totals, uniform * totals[-1]))


def _opening(model: Layerwise) -> Array:
    """Return the BOS token, if the model starts its texts with one."""
    if not model.text.has_tokenizer:
        return np.empty(0, np.int64)
    marked, bare = (model.text.tokenize("a", add_special_tokens=add) for add in (True, False))
    return np.array([token for token in marked[:1] if [token] != bare[:1]], np.int64)


def _chat_opening(model: Layerwise) -> list[int]:
    """Return a chat up to the user's first word. The model then writes both parts."""
    if not (model.text.has_tokenizer and model.text.has_chat_template):
        return []
    mark = "\N{OBJECT REPLACEMENT CHARACTER}"
    try:
        chat = model.text.render_chat([{"role": "user", "content": mark}])
    except FormatError:
        model.source.notices.tell(
            "the chat template does not render, so the calibration text has no chats"
        )
        return []
    return model.text.tokenize(chat.partition(mark)[0], add_special_tokens=False)


def _check_ids(ids: list[int], model: Layerwise) -> None:
    if max(ids) >= model.vocabulary:
        raise FormatError(
            f"{model.label}: its tokenizer gives token {max(ids)}, but the model has only "
            f"{model.vocabulary}; convert it with its own tokenizer"
        )
