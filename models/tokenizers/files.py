"""The files that describe a model's tokenizer, and the settings in them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...format.lazy import cached_property
from ..values import parse_json_object
from .vocabulary import Json, UnsupportedTokenizerError, well_formed

TEMPLATE_FILE = "chat_template.jinja"
TEMPLATES_FOLDER = "additional_chat_templates"
DEFAULT_TEMPLATE = "default"
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATES_FOLDER}/(.+)\.jinja")
# Mistral numbers its SentencePiece files by the version of their chat format.
VOCABULARY_FILE = re.compile(
    r"(tokenizer|tekken|vocab)\.json|tokenizer\.model(\.v\w+)?|sentencepiece\.bpe\.model|vocab\.txt"
)
_BERT_OPTIONS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # they rebuild nothing
_CUTS_LEFT = re.compile(rb'"truncation":\s*\{[^}]*"direction":\s*"Left"')
_HEAD_BYTES = 1024  # of tokenizer.json, in which the library writes its truncation
_UNSUPPORTED_OPTIONS = (
    "split_special_tokens",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(\.0)?")
GUARDS_CHATS = "sanitize_control_tokens"


def has_vocabulary(names: Iterable[str]) -> bool:
    return any(map(VOCABULARY_FILE.fullmatch, names))


def is_kept_option(key: str) -> bool:
    """Whether an option matters after the tokenizer is built, so that GGUF must carry it."""
    is_token = key.endswith("_token") and not key.startswith("add_")
    return is_token or key in (GUARDS_CHATS, "truncation_side", "model_max_length")


class TokenizerFiles:
    """A model's assets, parsed when they are first needed. A file that is absent is empty."""

    def __init__(self, assets: Mapping[str, bytes], label: object, config: Json | None = None):
        self.assets, self.label, self._config = assets, label, config

    def json(self, name: str) -> Json:
        return parse_json_object(self.assets.get(name, b"{}"), Path(str(self.label)), name)

    def lines(self, name: str) -> list[str]:
        return self._text(name).removesuffix("\n").split("\n")

    def _text(self, name: str) -> str:
        """Read as transformers reads text, with any line ending as a newline."""
        return re.sub(r"\r\n?", "\n", self.assets[name].decode("utf-8-sig"))

    @cached_property
    def pipeline(self) -> Json:
        return self.json("tokenizer.json")

    @cached_property
    def options(self) -> Json:
        """The arguments of transformers' tokenizer class."""
        options = self.json("special_tokens_map.json") | self.json("tokenizer_config.json")
        for key in filter(options.get, _UNSUPPORTED_OPTIONS):
            raise UnsupportedTokenizerError(
                f"'{key}' in tokenizer_config.json is not supported; to do without, "
                f"convert the model with --set {key}=false"
            )
        return options

    @cached_property
    def bert_settings(self) -> Json:
        """What the options say of a BertNormalizer. They overrule tokenizer.json's."""
        is_generic = (
            str(self.options.get("tokenizer_class")).removesuffix("Fast") in GENERIC_CLASSES
        )
        stated = {ours: key for ours, key in _BERT_OPTIONS.items() if key in self.options}
        return {} if is_generic else {ours: self.options[key] for ours, key in stated.items()}

    @property
    def model_file(self) -> bytes | None:
        names = sorted(name for name in self.assets if name.startswith("tokenizer.model"))
        return self.assets[names[0]] if names else None

    def kept_options(self) -> Json:
        """Return the options that matter after the tokenizer is built."""
        kept = {key: value for key, value in self.options.items() if is_kept_option(key)}
        if _CUTS_LEFT.search(self.assets.get("tokenizer.json", b""), 0, _HEAD_BYTES):
            kept.setdefault("truncation_side", "left")
        return kept | self.named_tokens()

    @cached_property
    def config(self) -> Json:
        config = self.json("config.json") if self._config is None else self._config
        inner = config.get("text_config")
        return inner | config if isinstance(inner, dict) else config

    @cached_property
    def generation_config(self) -> Json:
        return self.json("generation_config.json")

    def named_tokens(self) -> dict[str, str]:
        """Return the texts of `bos_token`, `eos_token` and the like, by those names."""
        extra = self.options.get("extra_special_tokens")
        named = self.options | (extra if isinstance(extra, dict) else {})
        texts = {key: token_text(value) for key, value in named.items() if key.endswith("_token")}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def listed_tokens(self) -> list[str]:
        """Return the texts of the special tokens that have no name."""
        lists = (self.options.get(f"{kind}_special_tokens") for kind in ("additional", "extra"))
        return [token_text(token) for found in lists if isinstance(found, list) for token in found]

    def configured_tokens(self) -> dict[int, Json]:
        """Return the added tokens that are listed outside tokenizer.json. The newer list wins."""
        older = {int(n): {"content": text} for text, n in self.json("added_tokens.json").items()}
        newer = self.options.get("added_tokens_decoder") or {}
        return older | {int(number): token for number, token in newer.items()}

    def chat_templates(self) -> dict[str, str]:
        """Return each template by its name. Files overrule the options."""
        with well_formed("its chat template"):
            names = {m[1]: m[0] for m in map(_NAMED_TEMPLATE.fullmatch, self.assets) if m}
            names[DEFAULT_TEMPLATE] = TEMPLATE_FILE
            stated = (
                {name: self._text(file) for name, file in names.items() if self.assets.get(file)}
                or self.options.get("chat_template")
                or self.json("chat_template.json").get("chat_template")
                or {}
            )
            if isinstance(stated, str):
                return {DEFAULT_TEMPLATE: stated}
            if isinstance(stated, list):
                stated = {entry["name"]: entry["template"] for entry in stated}
            if not all(isinstance(text, str) for pair in stated.items() for text in pair):
                raise TypeError("a name or a template is not text")
            return {name: template for name, template in stated.items() if name and template}


def token_text(token: Any) -> Any:
    """The options give a token as its text, or as an object with the rules for matching it."""
    return token.get("content") if isinstance(token, dict) else token


def stated_ids(config: Mapping[str, Any], role: str) -> list[int]:
    """Some editors write an id as 2.0 or "2". Dropping it would lose a stop token."""
    stated = config.get(f"{role}_token_id")
    texts = map(str, stated if isinstance(stated, list) else [stated])
    return [int(whole[1]) for whole in map(_WHOLE_NUMBER.fullmatch, texts) if whole]
