"""The engine of `generate` for a model that the runtime refuses: transformers."""

from typing import Any

import torch
from transformers import LogitsProcessorList, TextStreamer

from ... import native
from ...format.errors import FormatError
from ...loader.experts.cache import ExpertCache
from ...loader.torch import load_model, load_tokenizer
from ...loader.torch.lazy import LazyWeight
from ...loader.torch.settings import as_format_error, quietly
from ...models.tokenizers.chat_template import ChatTemplate
from ...models.tokenizers.files import stated_ids
from ...models.tokenizers.vocabulary import stop_tokens
from ...runtime.sampling import Sampler
from ...runtime.text import Messages, UntilStop, check_not_far_past, stop_strings
from .engines import Prompt, Sampling, Setup, Write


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
        def encode(text: str, *, add_special_tokens: bool = False) -> list[int]:
            encoded = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
            return list(encoded["input_ids"])

        text = prompt if isinstance(prompt, str) else self._rendered(prompt)
        if self.context_length:
            check_not_far_past(self.context_length, text, lambda part: len(encode(part)))
        return encode(text, add_special_tokens=isinstance(prompt, str))

    def _rendered(self, chat: Messages) -> str:
        """transformers' own rendering has no limits."""
        with as_format_error(self._label, "chat template"):
            template = ChatTemplate(self._tokenizer.get_chat_template(), self._label)
        named = self._tokenizer.special_tokens_map
        return template.render(chat, **named, add_generation_prompt=True)

    def _stop_tokens(self) -> list[int]:
        configs = self._model.generation_config.to_dict(), self._model.config.to_dict()
        stated = [n for config in configs for n in stated_ids(config, "eos")]
        stated += stated_ids({"eos_token_id": self._tokenizer.eos_token_id}, "eos")
        find = self._tokenizer.get_vocab().get
        return stop_tokens(stated, find, str(self._tokenizer.chat_template))

    def run(self, prompt: Prompt, max_tokens: int, sampling: Sampling, write: Write) -> None:
        settings = {
            k: v for k, v in self._model.generation_config.to_dict().items() if v is not None
        }
        tokens = torch.tensor([self.tokenize(prompt)])
        sampler = Sampler(**sampling, settings=settings, label=self._label)
        shown = UntilStop(stop_strings(settings, self._label))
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
                eos_token_id=self._stop_tokens() or None,
                tokenizer=self._tokenizer,  # for the stop strings
                streamer=_Streamer(self._tokenizer, shown, write),
            )


def _pick(sampler: Sampler, scores: torch.Tensor) -> torch.Tensor:
    """Leave transformers only the token that the runtime's sampler draws."""
    chosen = torch.zeros_like(scores)
    chosen[0, sampler.pick(scores[0].float().numpy())] = 1
    return chosen


def _kernel(model: Any) -> str:
    weights = (weight for weight in model.parameters() if isinstance(weight, LazyWeight))
    if types := set().union(*(weight.source.packed_types for weight in weights)):
        return f"{native.isa()} ({', '.join(sorted(types))})"
    return f"torch ({str(model.dtype).removeprefix('torch.')})"


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, shown: UntilStop, write: Write) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._shown, self._write = shown, write
        self._count = -1  # the first call brings the prompt

    def put(self, value: Any) -> None:
        self._count += 1
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(self._shown.add(text, is_last=stream_end), self._count)
