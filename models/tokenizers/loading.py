"""Any model's tokenizer as the tokenizers library runs it, without transformers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import building, from_gguf, shortcuts
from .files import TokenizerFiles, stated_ids
from .reading import read_vocabulary
from .vocabulary import MATCHING_RULES, Vocabulary, blamed_on, well_formed

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class ModelTokenizer:
    """Each part is read when it is first used. Files overrule GGUF's metadata."""

    def __init__(
        self, assets: Mapping[str, bytes], metadata: Mapping[str, Any], label: object
    ) -> None:
        self.files, self._metadata = TokenizerFiles(assets, label), metadata
        has_files = any(name in assets for name in _VOCABULARY_FILES)
        self._is_gguf = not has_files and from_gguf.has_gguf_tokenizer(metadata)
        self.exists = has_files or self._is_gguf or "ggml.tokens" in metadata
        self._has_shortcuts = self._is_gguf and shortcuts.apply_to(metadata)
        self._first: tuple[str, Tokenizer] | None = None

    def tokenizer_for(self, text: str) -> "Tokenizer":
        """A process that meets only one short text need not wait for the whole tokenizer."""
        if self._has_shortcuts and self._first is None and shortcuts.suit(text):
            with blamed_on(self.files.label), well_formed("its tokenizer"):
                self._first = text, shortcuts.tokenizer_for(text, self._metadata)
        first = self._first
        return first[1] if first and first[0] == text else self.tokenizer

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        if not self._has_shortcuts:
            return str(self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))
        with blamed_on(self.files.label), well_formed("its tokenizer"):
            return shortcuts.decode(ids, self._metadata, skip_special_tokens=skip_special_tokens)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """It neither pads nor truncates, whatever tokenizer.json was saved with."""
        from tokenizers import Tokenizer

        with blamed_on(self.files.label):
            if "tokenizer.json" not in self.files.assets:
                with well_formed("its tokenizer"):
                    return building.build_tokenizer(self._vocabulary())
            with well_formed("tokenizer.json"):
                content = self.files.assets["tokenizer.json"].decode("utf-8-sig")
                tokenizer: Tokenizer = Tokenizer.from_str(content)
            tokenizer.no_padding()
            tokenizer.no_truncation()
            with well_formed("tokenizer_config.json"):
                self._add_configured_tokens(tokenizer)
        return tokenizer

    def _vocabulary(self) -> Vocabulary:
        """It is not kept, since it takes more memory than the tokenizer built from it."""
        if self._is_gguf:
            return from_gguf.gguf_vocabulary(self._metadata)
        return read_vocabulary(self.files, self._metadata)

    def _add_configured_tokens(self, tokenizer: "Tokenizer") -> None:
        """Some models list the tokens of their chat template only beside tokenizer.json."""
        from tokenizers import AddedToken

        known = tokenizer.get_added_tokens_decoder()
        for number, token in sorted(self.files.configured_tokens().items()):
            if number not in known and tokenizer.id_to_token(number) in (None, token["content"]):
                rules = {rule: bool(token.get(rule)) for rule in (*MATCHING_RULES, "special")}
                tokenizer.add_tokens([AddedToken(token["content"], **rules)])

    @cached_property
    def _implied_ids(self) -> dict[str, Any]:
        """Give `bos_token_id` and the like for a model that has no config to state them."""
        if self._is_gguf:
            return from_gguf.special_token_ids(self._metadata)
        if self.files.config or "tokenizer.json" in self.files.assets:
            return {}
        with blamed_on(self.files.label):
            vocabulary = self._vocabulary()
        return {"bos_token_id": vocabulary.special.get("bos"), "eos_token_id": vocabulary.stops}

    def _ids(self, role: str) -> list[int]:
        configs = (self.files.generation_config, self.files.config, self._implied_ids)
        return next(filter(None, (stated_ids(config, role) for config in configs)), [])

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The texts of `bos_token`, `eos_token` and the like, which chat templates use."""
        named = self.files.named_tokens()
        for role in ("bos", "eos", "pad"):
            if f"{role}_token" not in self.files.options:
                named |= {f"{role}_token": self._token(n) for n in self._ids(role)[:1]}
        return named

    def _token(self, number: int) -> str:
        if self._has_shortcuts and number >= 0:
            return self.decode([number], skip_special_tokens=False)
        is_known = 0 <= number < self.tokenizer.get_vocab_size()
        return (self.tokenizer.id_to_token(number) or "") if is_known else ""

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Those of the generation config or the config, as in transformers, or the tokenizer's."""
        if stated := self._ids("eos"):
            return frozenset(stated)
        end = None if "eos_token_id" in self.files.config else self.named_tokens.get("eos_token")
        number = self.tokenizer.token_to_id(end) if end else None
        return frozenset(() if number is None else [number])

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        with blamed_on(self.files.label):
            return from_gguf.gguf_chat_templates(self._metadata) | self.files.chat_templates()
