"""The tokens to calibrate on: from the user's file, or written by the model itself."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import native
from ...format.atomic import scratch_folder
from ...format.dtypes import Array
from ...format.errors import FormatError
from ...loader import load
from ...loader.packed import Floats
from ...native.runtime import SPAN
from ...runtime.network import Feed, Network
from ...runtime.state import State
from ..running.pipeline import Advance
from ..targets import container
from ..targets.destination import write_output
from ..targets.output_plan import Request
from .layerwise import Layerwise, Windows

LEAST_TOKENS = 512
MOST_TOKENS = 32_768  # more bring the model hardly any closer
_FILE_WINDOW = 512  # tokens, as llama-imatrix reads them
_MAX_FILE_BYTES, _READ_BYTES = 1 << 30, 1 << 20
_PASSAGES, _PASSAGE_CHARACTERS = 128, 4096  # all that is tokenised of a long file
_HELD_OUT_TOKENS = 1024
_HELD_OUT_SHARE = 8  # of a short text, one token in this many

OWN_TOKENS = 16_384
_CHAT_SHARE = 4  # one row in this many is a chat
_SEED = 0
_CACHE_BYTES = 1 << 30  # of keys and values, which limits the rows that are written together
_MOST_ROWS = 128
_UNWRITTEN = -1


class Texts(NamedTuple):
    calibration: Windows
    held_out: Windows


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
            f"{LEAST_TOKENS}; give about {OWN_TOKENS:,}, or use --calibrate self"
        )
    opening = _opening(model)
    _check_ids([*opening, ids.max()], model)
    length = max(1, min(_FILE_WINDOW, model.longest_window) - len(opening))

    def windows(part: Array) -> list[Array]:
        pieces = np.array_split(part, math.ceil(len(part) / length))
        return [np.concatenate([opening, piece]) for piece in pieces]

    held_out = min(_HELD_OUT_TOKENS, len(ids) // _HELD_OUT_SHARE)
    whole = windows(ids[:-held_out])
    kept = np.linspace(0, len(whole) - 1, min(len(whole), MOST_TOKENS // length), dtype=int)
    return Texts([whole[number] for number in kept], windows(ids[-held_out:]))


def write_text(model: Layerwise, tokens: int) -> Texts:
    """Sample rows at temperature 1, each from a random first token or from a chat's opening."""
    length, random = min(SPAN, model.longest_window), np.random.default_rng(_SEED)
    held_out = math.ceil(_HELD_OUT_TOKENS / length)
    rows = np.full((math.ceil(tokens / length) + held_out, length), _UNWRITTEN)
    opening = _opening(model)
    known = model.spec.vocabulary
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
        path, copy = folder / "copy", replace(model.source, tensors=model.in_q8_0)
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
    memory, used = model.scratch_array((len(rows) * network.layout.first_page_bytes,), np.uint8), 0

    def allocate(size: int, will_fill: bool) -> Array:
        nonlocal used
        return memory[used : (used := used + size)]

    states = [State(network.layout, allocate) for _ in rows]
    for position in range(1, rows.shape[1]):
        feeds = list(map(Feed, states, rows[:, position - 1, np.newaxis]))
        drawn = [_draw(logits[0], random.random()) for logits in network.step(feeds)]
        rows[:, position] = np.where(rows[:, position] == _UNWRITTEN, drawn, rows[:, position])
        advance(1)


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
    if max(ids) >= model.spec.vocabulary:
        raise FormatError(
            f"{model.label}: its tokenizer gives token {max(ids)}, but the model has only "
            f"{model.spec.vocabulary}; convert it with its own tokenizer"
        )
