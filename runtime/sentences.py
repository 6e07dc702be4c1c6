"""What a sentence-transformers model does before and after its transformer."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..format.errors import FormatError
from ..format.lazy import cached_property
from ..loader.packed import Floats, kernel_matrix
from ..models.binding import Binding
from ..models.sentence import sentence_files, sentence_modules, sentence_settings
from ..models.tokenizers.files import TokenizerFiles
from ..models.tokenizers.from_gguf import gguf_options
from ..models.values import UnsupportedModelError, Values, parse_json_object
from ..native import runtime as kernels
from .text import Text


def _weighted_mean(rows: Floats, first: int) -> Any:
    weights = np.arange(first + 1, first + len(rows) + 1, dtype=np.float32)
    return (rows * weights[:, np.newaxis]).sum(0) / np.float32(weights.sum(dtype=np.float64))


# Each gets a text's rows from a first position on. numpy adds whole rows in order, so these sums
# are the same on every CPU.
_POOLINGS: dict[str, Callable[[Floats, int], Any]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / np.float32(len(rows)),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / np.sqrt(np.float32(len(rows))),
    "weightedmean": _weighted_mean,
}
# A dense layer's activations, by their class in torch. Each works in place.
_ACTIVATIONS: dict[str, Callable[[Floats], object]] = {
    "Identity": lambda x: None,
    "ReLU": lambda x: np.maximum(x, 0, out=x),
    "Tanh": lambda x: kernels.soft_cap(x, 1.0),
}
# Keys of a module's config that only have these values here.
_FIXED = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_LENGTH_BYTES = 8  # before a safetensors header
_LEAST_NORM = 1e-12  # torch's, so that a vector of zeros stays one


class SentencePipeline:
    """Without sentence-transformers' files, it takes the mean of the tokens, as that library does.

    A model from GGUF has those files made from its metadata.
    """

    def __init__(
        self, assets: Mapping[str, bytes], metadata: Mapping[str, Any], binding: Binding, label: str
    ) -> None:
        if binding.naming.kind == "gguf":
            assets = {**sentence_files(binding.spec, metadata), **assets}
        self._assets, self._label = assets, label
        settings, modules = binding.spec, sentence_modules(assets, label)
        pooling = modules.pooling if modules else "mean"
        self._poolings = [
            self._known("pooling", mode, _POOLINGS) for mode in f"{pooling}".split("+")
        ]
        self.width = settings.width * len(self._poolings)
        self._steps: list[Callable[[Floats], Floats]] = []
        builders = {"Dense": self._dense, "Normalize": self._normalizer}
        for kind, folder in modules.after if modules else ():
            self._steps.append(self._known("module", kind, builders)(folder))

        options = gguf_options(metadata) | TokenizerFiles(assets, label).kept_options()
        self._stated = stated = sentence_settings(assets, options, settings.context, label)
        self._pools_prompt = not modules or modules.include_prompt
        self._text = Text(assets, metadata, label, lowercases=stated.do_lower_case)
        self.width = min(self.width, stated.truncate_dim or self.width)
        self.max_length = stated.max_seq_length

    def tokens(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"each text must be a str, not {type(text).__name__}")
        prompted = self._stated.default_prompt + text
        return self._text.truncated_tokens(prompted, self.max_length, self._stated.truncation_side)

    @cached_property
    def _unpooled(self) -> int:
        """How many of each text's first tokens are left out, as being the prompt."""
        if self._pools_prompt or not self._stated.default_prompt:
            return 0
        prompt = self.tokens("")
        return len(prompt) - (not self._text.detokenize(prompt[-1:], skip_special_tokens=True))

    def finish(self, texts: Sequence[Floats]) -> Floats:
        """Turn each text's rows into its vector."""
        first = self._unpooled
        if any(len(rows) <= first for rows in texts):
            raise ValueError("a text adds no tokens to the prompt, so it has no vector")
        pooled = [[pool(rows[first:], first) for pool in self._poolings] for rows in texts]
        vectors = np.array(pooled, np.float32).reshape(len(texts), -1)
        for step in self._steps:
            vectors = step(vectors)
        return np.ascontiguousarray(vectors[:, : self.width])

    def _config(self, name: str) -> Values:
        return Values(parse_json_object(self._assets.get(name, b"{}"), self._label, name), name)

    def _known(self, what: str, name: object, table: Mapping[str, Any]) -> Any:
        if name not in table:
            raise self._unsupported(f"the {what} '{name!s:.60}', only {', '.join(table)}")
        return table[str(name)]

    def _unsupported(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._label}: the runtime does not have {what}; use sentence-transformers"
        )

    def _module_config(self, folder: str) -> Values:
        config = self._config(f"{folder}/config.json")
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise self._unsupported(f"the '{key}' of {config.what:.200}")
        return config

    def _normalizer(self, folder: str) -> Callable[[Floats], Floats]:
        self._module_config(folder)
        return _normalize

    def _dense(self, folder: str) -> Callable[[Floats], Floats]:
        config, name = self._module_config(folder), f"{folder}/model.safetensors"
        if missing := [each for each in (config.what, name) if each not in self._assets]:
            raise FormatError(
                f"{self._label}: its dense layer lacks {missing[0]:.200}; convert the model's "
                "whole folder again"
            )
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        content, outputs = self._assets[name], config.get("out_features")
        try:
            weight = _read_tensor(content, "linear.weight", [outputs, self.width])
            bias = config.get("bias", True) and _read_tensor(content, "linear.bias", [outputs])
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(
                f"{self._label}: {name:.200} is not a dense layer from {self.width} to "
                f"{outputs!s:.20} features ({error!s:.200}); download the model again"
            ) from None
        self.width = len(weight)
        linear = kernels.Linear(
            kernel_matrix(weight), bias.tobytes() if isinstance(bias, np.ndarray) else None
        )
        activate = self._known("activation", activation, _ACTIVATIONS)
        return partial(_apply_dense, kernels.Projection((linear,)), self.width, activate)


def _read_tensor(safetensors: bytes, name: str, shape: list[Any]) -> Floats:
    data = _LENGTH_BYTES + int.from_bytes(safetensors[:_LENGTH_BYTES], "little")
    entry = json.loads(safetensors[_LENGTH_BYTES:data])[name]
    start, end = entry["data_offsets"]
    if entry["shape"] != shape or not 0 <= start < end:
        raise ValueError(f"'{name}' has shape {entry['shape']}")
    values = np.frombuffer(
        safetensors[data + start : data + end], _SAFETENSORS_TYPES[entry["dtype"]]
    )
    return values.reshape(shape).astype(np.float32)


def _apply_dense(
    projection: kernels.Projection, width: int, activate: Callable[[Floats], object], x: Floats
) -> Floats:
    out = np.empty((len(x), width), np.float32)
    kernels.project_rows(projection, x, out, 1)
    activate(out)
    return out


def _normalize(vectors: Floats) -> Floats:
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(1, keepdims=True))
    normalized: Floats = (vectors / np.maximum(norms, _LEAST_NORM)).astype(np.float32)
    return normalized
