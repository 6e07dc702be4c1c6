"""What an adapter changes besides weights: the tie, the vocabulary's size and the tokenizer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....format.errors import FormatError, listed
from ....format.gguf import TYPES_ASSET
from ....models.binding import has_gguf_names, stated_family
from ....models.config import CONFIG
from ....models.gguf_metadata import ARCHITECTURE_KEY, gguf_family
from ....models.guessing import OUTPUT_HEAD, TOKEN_EMBEDDING
from ....models.naming import plain_name
from ....models.roles import Role
from ....models.tokenizers import gguf_keys
from ....models.tokenizers.files import DEFAULT_TEMPLATE, TokenizerFiles, has_vocabulary
from ....models.tokenizers.to_gguf import Fields, tokenizer_fields
from ...running.zip_members import hold_same_bytes
from ...source import Source
from ...sources.folders.hub import is_tokenizer_file
from ...tensors import Tensor
from ..editing import json_asset, with_json_asset
from .reading import ADAPTER_CONFIG, Adapter

_TIE = "tie_word_embeddings"
_CLASS_WITH_HEAD = re.compile(r"CausalLM|LMHead|ConditionalGeneration|MaskedLM|PreTraining")
_CLASS_THAT_UNTIES = re.compile(r"CausalLM|LMHead")  # in others, the flag has further effects
_HEAD_MODULES = {"gpt_neox": "embed_out", "biogpt": "output_projection"}  # or else lm_head
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|.*\.(model|tiktoken)")
_TEMPLATE_FILE = re.compile(r".*chat_template.*")
_TOKEN_ID = re.compile(rb'"id":\s*([0-9]{1,9}),\s*"content"')  # of tokenizer.json's added tokens


class Vocabulary:
    """A base model's tensors that have a row for each token."""

    def __init__(self, source: Source, config: dict[str, Any]) -> None:
        self._base, self._config = source.tensors, config
        self._classes = str(config.get("architectures"))
        embeddings = [name for name in self._base if TOKEN_EMBEDDING.fullmatch(name)]
        heads = [name for name in self._base if OUTPUT_HEAD.fullmatch(plain_name(name))]
        self.embedding = embeddings[0] if embeddings else ""
        usual_head = f"{_HEAD_MODULES.get(str(config.get('model_type')), 'lm_head')}.weight"
        is_gguf = has_gguf_names(self._base, source.metadata)
        self.head = heads[0] if heads else "output.weight" if is_gguf else usual_head
        self._bias = self.head.removesuffix("weight") + "bias"
        self.per_token = {*embeddings, self.head, self._bias}
        family = gguf_family(source.metadata) if is_gguf else stated_family(source.assets)
        is_decoder = bool(family and Role.HEAD in family.roles)
        self._can_untie = (
            is_decoder or "architectures" not in config or _CLASS_THAT_UNTIES.search(self._classes)
        )
        self._is_tied_for_good = bool(is_gguf and family and family.gguf.head == "never")
        if not embeddings:
            self.is_tied = False
        elif is_gguf and heads:  # some architectures need a copy of a tied head
            self.is_tied = hold_same_bytes(
                *(self._base[n].array for n in (self.head, self.embedding))
            )
        elif is_gguf:
            self.is_tied = is_decoder
        elif heads:
            is_same = self._base[self.head] == self._base[self.embedding]
            self.is_tied = is_same or bool(config.get(_TIE))
        else:
            has_head = "architectures" not in config or _CLASS_WITH_HEAD.search(self._classes)
            self.is_tied = bool(has_head and config.get(_TIE, True))

    def absent_head(self) -> dict[str, Tensor]:
        """Return the head that the file leaves out because it is the embedding."""
        is_absent = self.is_tied and self.head not in self._base
        return {self.head: self._base[self.embedding]} if is_absent else {}

    def size(self, tensors: Mapping[str, Tensor]) -> int:
        shape = tensors[self.embedding].model_shape if self.embedding else ()
        return shape[0] if shape else 0

    def settle(
        self, merged: dict[str, Tensor], adapter: Adapter
    ) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
        """Return the tensors to write, the config that describes them, and notices."""
        tensors, config, notices = dict(merged), self._config, []
        embedding, head = tensors.get(self.embedding), tensors.get(self.head)
        if self.is_tied and embedding and head:
            before = self._base.get(self.head, self._base[self.embedding])
            if adapter.settings.keeps_tie and head == before:
                head = embedding
            is_untouched = head == before and embedding == self._base[self.embedding]
            if is_untouched or hold_same_bytes(embedding.array, head.array):
                tensors[self.head] = head if is_untouched else embedding
            elif self._is_tied_for_good:
                raise FormatError(
                    f"{adapter.source.path}: it unties {self.embedding} from the model's head, "
                    "which this architecture's GGUF files cannot do; convert the base with "
                    "--to hf, and merge into that"
                )
            elif self._can_untie:
                config = _with_setting(config, _TIE, False)
                notices.append(f"the adapter unties {self.head} from {self.embedding}")
            else:
                raise FormatError(
                    f"{adapter.source.path}: it unties {self.embedding} from the model's head, "
                    f"which is supported only in decoders, not in {self._classes:.100}; "
                    "keep the adapter apart from this model"
                )
            if not notices and self.head not in self._base:
                del tensors[self.head]

        old, new = self.size(self._base), self.size(tensors)
        for name in self.per_token & tensors.keys():
            rows = (self._base.get(name) or self._base[self.embedding]).model_shape[:1]
            if tensors[name].model_shape[:1] != ((new,) if rows == (old,) else rows):
                raise FormatError(
                    f"{adapter.source.path}: '{name}' would have shape {tensors[name].shape} in a "
                    f"model of {new} tokens; save the adapter with save_embedding_layers=True"
                )
        if new != old:
            config = _with_setting(config, "vocab_size", new)
            notices.append(f"the vocabulary went from {old} to {new} tokens")
        return tensors, config, notices


def _with_setting(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A model without a config gets none. One that also sees images has a second, for text."""
    if isinstance(config.get("text_config"), dict):
        config = config | {"text_config": config["text_config"] | {key: value}}
    return config and config | {key: value}


def take_tokenizer(model: Source, adapter: Source, old_size: int, vocabulary: Vocabulary) -> Source:
    """Use the tokenizer and the templates that were saved with the adapter, if any were."""
    given = {n: file for n, file in adapter.assets.items() if n not in (ADAPTER_CONFIG, CONFIG)}
    has_tokenizer = any(map(_VOCABULARY_FILE.fullmatch, given))
    has_template = any(map(_TEMPLATE_FILE.fullmatch, given)) or b'"chat_template"' in given.get(
        "tokenizer_config.json", b""
    )
    is_same = given.get("tokenizer.json", b"") == model.assets.get("tokenizer.json")

    def is_superseded(name: str) -> bool:  # a tokenizer's files outrank one another
        if _TEMPLATE_FILE.fullmatch(name):
            return has_template
        return has_tokenizer and not is_same and is_tokenizer_file(name)

    kept = {name: content for name, content in model.assets.items() if not is_superseded(name)}
    assets = kept | dict(sorted(given.items()))
    left_out, lacks = [], []
    if taken := sorted(name for name in given if given[name] != model.assets.get(name)):
        model.notices.tell(f"took the adapter's {listed(taken)}")
    if dropped := sorted(model.assets.keys() - assets.keys()):
        left_out.append(f"the base's {listed(dropped)}, which the adapter's tokenizer replaces")
    if adapter.assets.get(CONFIG) not in (None, model.assets.get(CONFIG)):
        left_out.append(f"the adapter's {CONFIG}")

    size = vocabulary.size(model.tensors)
    last_id = max(map(int, _TOKEN_ID.findall(given.get("tokenizer.json", b""))), default=0)
    known = max(map(int, _TOKEN_ID.findall(model.assets.get("tokenizer.json", b""))), default=0)
    is_gguf = TYPES_ASSET in model.assets
    if size > old_size > known and (is_gguf or has_vocabulary(model.assets)) and not has_tokenizer:
        lacks.append(
            f"{adapter.path} adds {size - old_size} tokens but has no tokenizer that knows them; "
            "save its tokenizer into that folder"
        )
    if 0 < size <= last_id and not is_same:
        model.notices.warn(
            f"{adapter.path}: its tokenizer has {last_id + 1} tokens but the model only {size}; "
            "save the adapter with save_embedding_layers=True"
        )
    model = replace(
        model, assets=assets, lacks=model.lacks + lacks, left_out=model.left_out + left_out
    )
    return _with_gguf_tokenizer(model, given, size, adapter.path) if is_gguf else model


def _with_gguf_tokenizer(
    model: Source, files: dict[str, bytes], size: int, where: object
) -> Source:
    """A model from GGUF has its tokenizer in keys. Those that the files do not speak of stay."""
    metadata, fields = dict(model.metadata), Fields()
    if has_vocabulary(files):
        ids = {
            key: metadata.get(gguf_keys.PREFIX + key) for key in ("bos_token_id", "eos_token_id")
        }
        named = TokenizerFiles(files, where).named_tokens()
        unnamed = {key: n for key, n in ids.items() if key.removesuffix("_id") not in named}
        fields = tokenizer_fields(files, {}, unnamed, size, where).fields
        for key, value in model.metadata.items():  # lists of the old tokens' traits
            if key.startswith(gguf_keys.PREFIX) and isinstance(value, list):
                del metadata[key]
    elif template := TokenizerFiles(files, where).chat_templates().get(DEFAULT_TEMPLATE):
        fields[gguf_keys.TEMPLATE] = template, "string"
    if (key := f"{metadata.get(ARCHITECTURE_KEY)}.vocab_size") in metadata and metadata[
        key
    ] != size:
        fields[key] = size, "u32"
    if not fields:
        return model
    types = json_asset(model, TYPES_ASSET)
    types["metadata"] = dict(types.get("metadata", {})) | {
        k: kind for k, (_, kind) in fields.items()
    }
    metadata |= {key: value for key, (value, _) in fields.items()}
    return with_json_asset(replace(model, metadata=metadata), TYPES_ASSET, types)
