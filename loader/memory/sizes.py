"""Sizes in bytes, as people write them."""

import re

_PREFIXES = "KMGT"
_STEP = 1024


def parse_size(text: str) -> int:
    """Read "500M", "1.5 GiB" or plain bytes. The prefixes are binary, however they are spelt."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write one like 500M or 2G")
    number, prefix = match.groups()
    return int(float(number) * _STEP ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
