"""The tokenizer that a file carries."""

import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...format.container import StrPath, map_container
from ...format.errors import FormatError
from ...models.tokenizers.llama3 import is_ranks_file, parse_ranks, special_tokens
from ..model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Data only, under names that stay in their folder on every system.
_UNPACKED = re.compile(
    r"(additional_chat_templates/)?(?!(con|prn|aux|nul|com\d|lpt\d)\.)"
    r"\w[\w.-]{0,100}\.(json|txt|model|spm|jinja|codes|tiktoken)",
    re.ASCII | re.IGNORECASE,
)
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|.*vocab.*|.*\.(model|spm|tiktoken)")


def load_tokenizer(path: StrPath) -> "PreTrainedTokenizerBase":
    """Give the transformers tokenizer that was embedded in a file when it was converted."""
    from . import settings  # imports transformers, which takes seconds

    with _open_assets(path) as file, tempfile.TemporaryDirectory() as folder:
        if not _has_vocabulary(file):
            raise FormatError(
                f"{file._label}: it has no tokenizer; convert the model's whole folder, with its "
                "tokenizer.json or tokenizer.model"
            )
        for name in filter(_UNPACKED.fullmatch, file.assets):
            content = file.assets[name]
            if name.lower().endswith(("config.json", "special_tokens_map.json")):
                content = json.dumps(settings.read_json(file, name)).encode()
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        with settings.as_format_error(file._label, "tokenizer"), settings.quietly():
            tokenizer = _build(file, folder)
        tokenizer.name_or_path = file._label
    return tokenizer  # type: ignore[no-any-return]


def has_tokenizer(path: StrPath) -> bool:
    with _open_assets(path) as file:
        return _has_vocabulary(file)


def _has_vocabulary(file: Model) -> bool:
    return any(map(_VOCABULARY.fullmatch, file.assets))


def _open_assets(path: StrPath) -> Model:
    """Read no weights, and build no variant of them."""
    return Model(map_container(path), None, None, None)


def _build(file: Model, folder: str) -> Any:
    import transformers

    if {"config.json", "tokenizer_config.json"} & file.assets.keys():
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if "tokenizer.model" not in file.assets:
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    content = file.assets["tokenizer.model"]
    if is_ranks_file(content):
        params = json.loads(file.assets.get("params.json", b"{}"))
        return _llama3_tokenizer(content, since_3_1=bool(params.get("use_scaled_rope")))
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


def _llama3_tokenizer(content: bytes, *, since_3_1: bool) -> Any:
    """Meta's file has only the ordinary tokens, as lines of base64 and rank."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks, special = parse_ranks(content), special_tokens(since_3_1=since_3_1)
    converter: Any = TikTokenConverter(extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader keeps a copy in a shared folder
    return PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(),
        bos_token=special[0],
        eos_token=special[1],
        add_bos_token=True,
    )
