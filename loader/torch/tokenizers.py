"""The tokenizer that a file carries."""

import codecs
import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...format.atomic import stays_inside
from ...format.container import StrPath, map_container
from ...format.errors import FormatError
from ...models.tokenizers.from_gguf import has_gguf_tokenizer, tokenizer_assets
from ...models.tokenizers.from_meta import with_hugging_face_tokenizer
from ..model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DATA = re.compile(
    r"(additional_chat_templates/)?[^/]+\.(json|txt|model|spm|jinja|codes|tiktoken|v[0-9]\w*)",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(r"(tokenizer|tekken)\.json|[^/]*(vocab.*|\.(model(\.v\w+)?|spm|tiktoken))")
_SETTINGS = ("config.json", "special_tokens_map.json")  # these may name code to run
_CONFIGS = {"config.json", "tokenizer_config.json"}


def load_tokenizer(path: StrPath) -> "PreTrainedTokenizerBase":
    """Return the transformers tokenizer that was embedded in a file when it was converted."""
    import transformers  # takes seconds

    from . import settings

    with _open_assets(path) as file, tempfile.TemporaryDirectory() as folder:
        assets = _tokenizer_assets(file)
        for name, content in assets.items():
            if name in file.assets and name.lower().endswith(_SETTINGS):
                content = json.dumps(settings.read_json(file, name)).encode()
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
        is_named = _CONFIGS & assets.keys()  # one of them says which class to use
        loader: Any = transformers.AutoTokenizer if is_named else transformers.TokenizersBackend
        with settings.as_format_error(file._label, "tokenizer"), settings.quietly():
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        tokenizer.name_or_path = file._label
    return tokenizer  # type: ignore[no-any-return]


def has_tokenizer(path: StrPath) -> bool:
    with _open_assets(path) as file:
        return _has_vocabulary(file) or has_gguf_tokenizer(file.metadata)


def _has_vocabulary(file: Model) -> bool:
    return any(map(_VOCABULARY.fullmatch, file.assets))


def _open_assets(path: StrPath) -> Model:
    """Read no weights, and build no variant of them."""
    return Model(map_container(path), None, None, None)


def _tokenizer_assets(file: Model) -> dict[str, bytes]:
    """Return the files for transformers: data only, under names that stay in their folder."""
    names = (name for name in file.assets if _DATA.fullmatch(name) and stays_inside(name))
    assets = {name: file.assets[name] for name in names}
    if not _has_vocabulary(file):
        if not has_gguf_tokenizer(file.metadata):
            raise FormatError(
                f"{file._label}: it has no tokenizer; convert the model's whole folder, with its "
                "tokenizer.json or tokenizer.model"
            )
        return tokenizer_assets(file.metadata, file._label)[0] | assets
    is_metas = not _CONFIGS & assets.keys() and {"params.json", "tokenizer.model"} & assets.keys()
    if is_metas and "tokenizer.json" not in assets:  # or one of Mistral's releases
        return with_hugging_face_tokenizer(assets, None, file._label)
    return assets
