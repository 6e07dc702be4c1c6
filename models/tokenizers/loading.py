"""Any model's tokenizer as the tokenizers library runs it, without transformers."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from ...format.lazy import cached_property, once_property
from . import building, from_gguf
from . import gguf_keys as keys
from .files import DEFAULT_TEMPLATE, GUARDS_CHATS, TokenizerFiles, has_vocabulary, stated_ids
from .vocabulary import (
    MATCHING_RULES,
    NORMAL,
    Algorithm,
    Vocabulary,
    blamed_on,
    spell_bytes,
    stop_tokens,
    well_formed,
)

_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_EXCERPT = 2000  # characters; searching a longer text for every token would save little
_MERGING = [
    kind.value for kind in Algorithm if kind not in (Algorithm.UNIGRAM, Algorithm.WORDPIECE)
]
_TOKENS, _KINDS = f"{keys.PREFIX}tokens", f"{keys.PREFIX}token_type"


class ModelTokenizer:
    """Each part is read when it is first used. Files overrule GGUF's metadata."""

    def __init__(
        self,
        assets: Mapping[str, bytes],
        metadata: Mapping[str, Any],
        label: object,
        *,
        lowercases: bool = False,
    ) -> None:
        self._lowercases = lowercases
        self.files, self._metadata = TokenizerFiles(assets, label), metadata
        has_files = has_vocabulary(assets)
        self._is_gguf = not has_files and from_gguf.has_gguf_tokenizer(metadata)
        self.exists = has_files or self._is_gguf or "ggml.tokens" in metadata
        is_bpe = metadata.get(f"{keys.PREFIX}model") in _MERGING and _KINDS in metadata
        self._has_excerpts = self._is_gguf and is_bpe and not lowercases
        self._first: tuple[str, Tokenizer] | None = None

    def tokenizer_for(self, text: str) -> Tokenizer:
        """The first short text gets an excerpt of a GGUF file's tokenizer.

        That takes a tenth of the time of the whole, and a fifth of that of a tokenizer.json.
        """
        if self._has_excerpts and self._first is None and len(text) <= _LONGEST_EXCERPT:
            form: Any = "NFKC" if keys.PREFIX + keys.NFKC in self._metadata else "NFC"
            if unicodedata.is_normalized(form, text):
                self._first = text, self._excerpt(text)
        first = self._first
        return first[1] if first and first[0] == text else self.tokenizer

    def _excerpt(self, text: str) -> Tokenizer:
        with blamed_on(self.files.label), well_formed("its tokenizer"):
            vocabulary = from_gguf.gguf_vocabulary(self._metadata, text)
            return building.build_tokenizer(vocabulary, is_excerpt=True)

    @once_property
    def _decoding(self) -> Tokenizer:
        """Any excerpt has the decoder, and every token but some ordinary ones."""
        if not self._has_excerpts:
            return self.tokenizer
        return self._first[1] if self._first else self._excerpt("")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self._decoding.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special}

    @cached_property
    def _respelled(self) -> dict[int, str]:
        """The byte-level decoder would take an added token's accented letters for single bytes."""
        decoder, added = self._decoding.decoder, self._decoding.get_added_tokens_decoder()
        if not decoder:
            return {}
        texts = {n: token.content for n, token in added.items() if not token.content.isascii()}
        spoiled = (n for n, text in texts.items() if _UNDECODED in decoder.decode([text]))
        return {n: spell_bytes(texts[n].encode()) for n in spoiled if _UNDECODED not in texts[n]}

    def decode(self, ids: Iterable[int]) -> str:
        """Ids that have no token give no text."""
        texts, decoder = list(filter(None, map(self._spelling, ids))), self._decoding.decoder
        return str(decoder.decode(texts)) if decoder else " ".join(texts)

    def _spelling(self, number: int) -> str | None:
        text = self._respelled.get(number) or self._decoding.id_to_token(number)
        if not text and self._has_excerpts and number < len(self._metadata[_TOKENS]):
            is_ordinary = self._metadata[_KINDS][number] == NORMAL
            text = self._metadata[_TOKENS][number].encode(errors="replace").decode() * is_ordinary
        return None if self._is_gguf and text == keys.padding_text(number) else text

    @once_property
    def tokenizer(self) -> Tokenizer:
        """It neither pads nor truncates, whatever tokenizer.json was saved with."""
        tokenizer = self._built()
        if self._lowercases:
            own: list[Any] = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return tokenizer

    def _built(self) -> Tokenizer:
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
                if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
                    for setting, value in self.files.bert_settings.items():
                        setattr(tokenizer.normalizer, setting, value)
                self._add_configured_tokens(tokenizer)
        return tokenizer

    def _vocabulary(self) -> Vocabulary:
        """It is not kept, since it takes more memory than the tokenizer built from it."""
        if self._is_gguf:
            return from_gguf.gguf_vocabulary(self._metadata)
        from .reading import read_vocabulary  # most models do without it

        return read_vocabulary(self.files, self._metadata)

    def _add_configured_tokens(self, tokenizer: Tokenizer) -> None:
        """Some models list the tokens of their chat template only beside tokenizer.json."""
        known = tokenizer.get_added_tokens_decoder()
        for number, token in sorted(self.files.configured_tokens().items()):
            if number not in known and tokenizer.id_to_token(number) in (None, token["content"]):
                rules = {rule: bool(token.get(rule)) for rule in (*MATCHING_RULES, "special")}
                tokenizer.add_tokens([AddedToken(token["content"], **rules)])

    @once_property
    def _implied_ids(self) -> dict[str, Any]:
        """`bos_token_id` and the like, where the vocabulary's own file states them."""
        if self._is_gguf:
            return from_gguf.special_token_ids(self._metadata)
        if not self.exists or "tokenizer.json" in self.files.assets:
            return {}
        with blamed_on(self.files.label):
            vocabulary = self._vocabulary()
        return {"bos_token_id": vocabulary.special.get("bos"), "eos_token_id": vocabulary.stops}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The texts of `bos_token`, `eos_token` and the like, which chat templates use."""
        if self._is_gguf:
            with blamed_on(self.files.label), well_formed("its tokenizer"):
                return from_gguf.gguf_named_tokens(self._metadata)
        named = self.files.named_tokens()
        configs = (self._implied_ids, self.files.config, self.files.generation_config)
        for role in ("bos", "eos", "pad"):
            ids = [n for config in configs for n in stated_ids(config, role) if 0 <= n < 1 << 32]
            if ids and f"{role}_token" not in self.files.options:
                named[f"{role}_token"] = self.tokenizer.id_to_token(ids[0]) or ""
        return named

    @cached_property
    def options(self) -> Mapping[str, Any]:
        with blamed_on(self.files.label):
            return from_gguf.gguf_options(self._metadata) | self.files.kept_options()

    @cached_property
    def guarded_tokens(self) -> list[str]:
        """The control tokens, if the model asks that messages be kept from spelling them."""
        return list(self.special_tokens.values()) if self.options.get(GUARDS_CHATS) else []

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        configs = (self.files.generation_config, self.files.config, self._implied_ids)
        stated = [number for config in configs for number in stated_ids(config, "eos")]
        if self._is_gguf or not self.exists:  # GGUF's ids have been through the rule
            return frozenset(stated)
        find, named = self.tokenizer.token_to_id, self.files.named_tokens()
        ends = [find(named[key]) for key in ("eos_token", "eot_token") if key in named]
        stated += [number for number in ends if number is not None]
        return frozenset(stop_tokens(stated, find, self.chat_templates.get(DEFAULT_TEMPLATE, "")))

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        with blamed_on(self.files.label):
            return from_gguf.gguf_chat_templates(self._metadata) | self.files.chat_templates()
