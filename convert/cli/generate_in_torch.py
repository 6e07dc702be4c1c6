"""Printing a model's text as it comes."""

import re
from typing import Any

import click
from transformers import TextStreamer

from ...format.errors import printable

_NOT_LAYOUT = re.compile(r"[^\n\t]+")


class Streamer(TextStreamer):
    """A model's output is as untrusted as its file, so control codes are escaped."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.count = -1  # the first call brings the prompt

    def put(self, value: Any) -> None:
        self.count += 1
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        click.echo(_NOT_LAYOUT.sub(lambda run: printable(run[0]), text), nl=stream_end)
