"""Any model's tokenizer as the tokenizers library runs it, without transformers."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer, normalizers

from ...format.lazy import cached_property, once_property
from . import building, from_gguf
from . import gguf_keys as keys
from .building import build_tokenizer
from .files import DEFAULT_TEMPLATE, GUARDS_CHATS, TokenizerFiles, has_vocabulary, stated_ids
from .from_gguf import gguf_vocabulary
from .pre_tokenizers import CHARACTER_LEVEL_NAMES
from .reading import read_vocabulary
from .vocabulary import (
    ADDED_KINDS,
    CONTROL,
    MATCHING_RULES,
    UNKNOWN,
    Algorithm,
    Vocabulary,
    blamed_on,
    spell_bytes,
    stop_tokens,
    well_formed,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer


_UNDECODED = "\N{REPLACEMENT CHARACTER}"

_LONGEST_TEXT = 2000  # characters; searching a longer text for every token would save little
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
        self._has_shortcuts = self._is_gguf and apply_to(metadata) and not lowercases
        self._first: tuple[str, Tokenizer] | None = None

    def tokenizer_for(self, text: str) -> Tokenizer:
        """A process that meets only one short text need not wait for the whole tokenizer."""
        if self._has_shortcuts and self._first is None and suit(text):
            with blamed_on(self.files.label), well_formed("its tokenizer"):
                self._first = text, tokenizer_for(text, self._metadata)
        first = self._first
        return first[1] if first and first[0] == text else self.tokenizer

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text = self._decode(ids, skip_special_tokens)
        if _UNDECODED not in text:
            return text
        # The byte-level decoder takes an added token's accented letters for single bytes.
        spoiled = {
            number: added
            for number in set(ids)
            if (added := self._added_text(number))
            and _UNDECODED in self._decode([number], skip_special_tokens)
        }
        return "".join(
            "".join(map(spoiled.__getitem__, run))
            if is_spoiled
            else self._decode(list(run), skip_special_tokens)
            for is_spoiled, run in groupby(ids, spoiled.__contains__)
        )

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if not self._has_shortcuts:
            return str(self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))
        with blamed_on(self.files.label), well_formed("its tokenizer"):
            return decode(ids, self._metadata, skip_special_tokens=skip_special_tokens)

    def _added_text(self, number: int) -> str | None:
        if self._has_shortcuts:
            return added_text(number, self._metadata)
        return self._added[number].content if number in self._added else None

    @cached_property
    def _added(self) -> dict[int, AddedToken]:
        return dict(self.tokenizer.get_added_tokens_decoder())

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
        added = self._added.values() if self.options.get(GUARDS_CHATS) else ()
        return [token.content for token in added if token.special]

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


def apply_to(metadata: Mapping[str, Any]) -> bool:
    is_bpe = metadata.get(f"{keys.PREFIX}model") == Algorithm.BYTE_LEVEL.value
    has_bytes = str(metadata.get(f"{keys.PREFIX}pre")) not in CHARACTER_LEVEL_NAMES
    return is_bpe and has_bytes and _KINDS in metadata and keys.PREFIX + keys.NFKC not in metadata


def suit(text: str) -> bool:
    return len(text) <= _LONGEST_TEXT and unicodedata.is_normalized("NFC", text)


def tokenizer_for(text: str, metadata: Mapping[str, Any]) -> "Tokenizer":
    """Return a tokenizer that is right for this one text."""
    vocabulary = gguf_vocabulary(metadata, spell_bytes(text.encode()))
    # Looking the merges up is faster than taking each of them apart.
    splits = {f"{t[:at]} {t[at:]}" for t in vocabulary.ids() for at in range(1, len(t))}
    vocabulary.merges = list(filter(splits.__contains__, vocabulary.merges))
    return build_tokenizer(vocabulary, is_excerpt=True)


def decode(ids: Iterable[int], metadata: Mapping[str, Any], *, skip_special_tokens: bool) -> str:
    from tokenizers.decoders import ByteLevel

    texts, kinds = metadata[_TOKENS], metadata[_KINDS]
    skipped = (CONTROL, UNKNOWN) if skip_special_tokens else ()
    shown = (
        texts[number].encode(errors="replace").decode()  # a token may not be UTF-8
        for number in ids
        if number < len(texts)
        and texts[number] != keys.padding_text(number)
        and kinds[number] not in skipped
    )
    return str(ByteLevel().decode(list(shown)))


def added_text(number: int, metadata: Mapping[str, Any]) -> str | None:
    is_added = number < len(metadata[_KINDS]) and metadata[_KINDS][number] in ADDED_KINDS
    return metadata[_TOKENS][number].encode(errors="replace").decode() if is_added else None
