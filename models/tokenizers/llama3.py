"""Llama 3's tokenizer.model: byte strings in base64, each with its rank."""

import base64
import itertools
import re

_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n")
# The special tokens follow the ranked ones. They are in Meta's code, not in the file.
_SPECIAL_COUNT = 256
_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    9: "eot_id",
}
_SPECIAL_SINCE_3_1 = {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}


def is_ranks_file(content: bytes) -> bool:
    return bool(_FIRST_LINE.match(content))


def parse_ranks(content: bytes) -> dict[bytes, int]:
    lines = (line.split() for line in content.decode("utf-8-sig").splitlines() if line)
    return {base64.b64decode(text, validate=True): int(rank) for text, rank in lines}


def special_tokens(*, since_3_1: bool) -> list[str]:
    named = _SPECIAL | (_SPECIAL_SINCE_3_1 if since_3_1 else {})
    reserved = (f"reserved_special_token_{number}" for number in itertools.count())
    return [f"<|{named.get(place) or next(reserved)}|>" for place in range(_SPECIAL_COUNT)]
