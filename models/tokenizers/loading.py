"""Any model's tokenizer as the tokenizers library runs it, without transformers."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...format.extras import needs_extra
from . import building, from_gguf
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

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """It neither pads nor truncates, whatever tokenizer.json was saved with."""
        with needs_extra("text"):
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
                ids = (n for n in self._ids(role)[:1] if 0 <= n < self.tokenizer.get_vocab_size())
                named |= {f"{role}_token": self.tokenizer.id_to_token(n) or "" for n in ids}
        return named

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
