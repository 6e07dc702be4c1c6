"""What an adapter changes besides weights: the tie, the vocabulary's size and the tokenizer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....format.errors import FormatError, listed
from ....models.config import CONFIG
from ....models.guessing import OUTPUT_HEAD, TOKEN_EMBEDDING
from ....models.naming import plain_name
from ....models.tokenizers.files import has_vocabulary
from ...running.zip_members import hold_same_bytes
from ...source import Source
from ...sources.folders.hub import is_tokenizer_file
from ...tensors import Tensor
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
        self._embedding = embeddings[0] if embeddings else ""
        usual_head = f"{_HEAD_MODULES.get(str(config.get('model_type')), 'lm_head')}.weight"
        self._head = heads[0] if heads else usual_head
        self._bias = self._head.removesuffix("weight") + "bias"
        self.per_token = {*embeddings, self._head, self._bias}
        if not embeddings:
            self._tied = False
        elif heads:
            is_same = self._base[self._head] == self._base[self._embedding]
            self._tied = is_same or bool(config.get(_TIE))
        else:
            has_head = "architectures" not in config or _CLASS_WITH_HEAD.search(self._classes)
            self._tied = bool(has_head and config.get(_TIE, True))

    def absent_head(self) -> dict[str, Tensor]:
        """Return the head that the file leaves out because it is the embedding."""
        is_absent = self._tied and self._head not in self._base
        return {self._head: self._base[self._embedding]} if is_absent else {}

    def size(self, tensors: Mapping[str, Tensor]) -> int:
        shape = tensors[self._embedding].model_shape if self._embedding else ()
        return shape[0] if shape else 0

    def settle(
        self, merged: dict[str, Tensor], adapter: Adapter
    ) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
        """Return the tensors to write, the config that describes them, and notices."""
        tensors, config, notices = dict(merged), self._config, []
        embedding, head = tensors.get(self._embedding), tensors.get(self._head)
        if self._tied and embedding and head:
            before = self._base.get(self._head, self._base[self._embedding])
            if adapter.settings.keeps_tie and head == before:
                head = embedding
            is_untouched = head == before and embedding == self._base[self._embedding]
            if is_untouched or hold_same_bytes(embedding.array, head.array):
                tensors[self._head] = head if is_untouched else embedding
            elif "architectures" not in config or _CLASS_THAT_UNTIES.search(self._classes):
                config = _with_setting(config, _TIE, False)
                notices.append(f"the adapter unties {self._head} from {self._embedding}")
            else:
                raise FormatError(
                    f"{adapter.source.path}: it unties {self._embedding} from the model's head, "
                    f"which is supported only in decoders, not in {self._classes:.100}; "
                    "keep the adapter apart from this model"
                )
            if not notices and self._head not in self._base:
                del tensors[self._head]

        old, new = self.size(self._base), self.size(tensors)
        for name in self.per_token & tensors.keys():
            rows = (self._base.get(name) or self._base[self._embedding]).model_shape[:1]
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
    given = {
        name: adapter.assets[name] for name in adapter.assets.keys() - {ADAPTER_CONFIG, CONFIG}
    }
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
    if size > old_size > known and has_vocabulary(model.assets) and not has_tokenizer:
        lacks.append(
            f"{adapter.path} adds {size - old_size} tokens but has no tokenizer that knows them; "
            "save its tokenizer into that folder"
        )
    if 0 < size <= last_id and not is_same:
        model.notices.warn(
            f"{adapter.path}: its tokenizer has {last_id + 1} tokens but the model only {size}; "
            "save the adapter with save_embedding_layers=True"
        )
    return replace(
        model,
        assets=assets,
        lacks=model.lacks + lacks,
        left_out=model.left_out + left_out,
    )
