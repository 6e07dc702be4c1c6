"""The engine of `generate` for a model that the runtime refuses: transformers."""

from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, TextStreamer

from ... import native
from ...format.errors import FormatError
from ...loader.experts.cache import ExpertCache
from ...loader.torch import load_model, load_tokenizer
from ...loader.torch.lazy import LazyWeight
from ...loader.torch.settings import as_format_error, quietly
from ...runtime.sampling import NonFiniteLogitsError, Sampler
from .generating import Prompt, Sampling, Setup, Write


class TorchEngine:
    def __init__(self, setup: Setup) -> None:
        if setup.threads:
            torch.set_num_threads(setup.threads)
        self._label = str(setup.path)
        self._tokenizer: Any = load_tokenizer(setup.path)
        self._model: Any = load_model(setup.path, expert_budget=setup.expert_budget)
        model: Any = self._model
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise FormatError(
                f"{setup.path}: a {type(model).__name__} does not generate text from text; run it "
                "with load_model"
            )
        length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.kernel = f"{_kernel(model)} in transformers"
        self.threads = torch.get_num_threads()
        self.context_length = int(length) if length and length > 0 else None
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self.expert_cache: ExpertCache | None = model.expert_cache

    def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer(prompt, verbose=False)["input_ids"])
        with as_format_error(self._label, "chat template"):
            encoded = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        return list(encoded["input_ids"])

    def run(self, prompt: Prompt, max_tokens: int, sampling: Sampling, write: Write) -> None:
        tokens, sampler = torch.tensor([self.tokenize(prompt)]), Sampler(**sampling)
        if self.context_length:
            used = 1 if self._model.config.is_encoder_decoder else tokens.shape[1]
            max_tokens = min(max_tokens, self.context_length - used)
        with torch.inference_mode(), quietly():
            self._model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=max_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                logits_processor=LogitsProcessorList([lambda _, scores: _pick(sampler, scores)]),
                streamer=_Streamer(self._tokenizer, write),
            )


def _pick(sampler: Sampler, scores: torch.Tensor) -> torch.Tensor:
    """Leave transformers only the token that the runtime's sampler draws."""
    if not scores.max().isfinite():
        raise NonFiniteLogitsError
    logits = np.nan_to_num(scores[0].float().numpy())  # a banned token has minus infinity
    chosen = torch.zeros_like(scores)
    chosen[0, sampler.pick(logits)] = 1
    return chosen


def _kernel(model: Any) -> str:
    weights = (weight for weight in model.parameters() if isinstance(weight, LazyWeight))
    if types := set().union(*(weight.source.packed_types for weight in weights)):
        return f"{native.isa()} ({', '.join(sorted(types))})"
    return f"torch ({str(model.dtype).removeprefix('torch.')})"


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Write) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write
        self._count = -1  # the first call brings the prompt

    def put(self, value: Any) -> None:
        self._count += 1
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text, self._count)
