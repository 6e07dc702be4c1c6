"""The engine of `generate` for a model that the runtime refuses: transformers."""

from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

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
from ...runtime.text import (
    TextStream,
    chat_variables,
    check_not_far_past,
    hidden_tokens,
    stop_strings,
)
from .engines import Job, Setup, Write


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

    def tokenize(self, job: Job) -> list[int]:
        def encode(text: str, *, add_special_tokens: bool = False) -> list[int]:
            encoded = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
            return list(encoded["input_ids"])

        prompt = job.prompt
        text = prompt if isinstance(prompt, str) else self._rendered(job)
        if self.context_length:
            check_not_far_past(self.context_length, text, lambda part: len(encode(part)))
        return encode(text, add_special_tokens=isinstance(prompt, str))

    def _rendered(self, job: Job) -> str:
        """transformers' own rendering has no limits."""
        with as_format_error(self._label, "chat template"):
            template = ChatTemplate(self._tokenizer.get_chat_template(tools=job.tools), self._label)
        variables = chat_variables(job.tools, job.template_arguments)
        return template.render(job.prompt, **self._tokenizer.special_tokens_map | variables)

    def _stop_tokens(self) -> list[int]:
        configs = self._model.generation_config.to_dict(), self._model.config.to_dict()
        stated = [n for config in configs for n in stated_ids(config, "eos")]
        stated += stated_ids({"eos_token_id": self._tokenizer.eos_token_id}, "eos")
        find = self._tokenizer.get_vocab().get
        return stop_tokens(stated, find, str(self._tokenizer.chat_template))

    def run(self, job: Job, write: Write) -> bool:
        """transformers applies the model's settings. The draw and the text are the runtime's."""
        stated = self._model.generation_config.to_dict()
        settings = {key: value for key, value in stated.items() if value is not None}
        prompt, is_translator = self.tokenize(job), self._model.config.is_encoder_decoder
        sampler = Sampler(**job.sampling, settings=settings, label=self._label)
        stream = self._stream(job, [] if is_translator else prompt, settings)
        most, count = job.max_tokens, 0
        if self.context_length:
            most = min(most, self.context_length - (1 if is_translator else len(prompt)))

        def pick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal count
            token, count = sampler.pick(scores[0].float().numpy()), count + 1
            write(stream.add(token, is_last=count == most), count)
            return torch.zeros_like(scores).index_fill(1, torch.tensor(token), 1)

        def has_stopped(*_: object, **__: object) -> torch.Tensor:
            return torch.tensor([stream.stopped])

        penalty = job.repetition_penalty
        with torch.inference_mode(), quietly():
            self._model.generate(
                input_ids=torch.tensor([prompt]),
                attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
                max_new_tokens=most,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                logits_processor=LogitsProcessorList([pick]),
                stopping_criteria=StoppingCriteriaList([has_stopped]),
                eos_token_id=self._stop_tokens() or None,
                tokenizer=self._tokenizer,  # for the model's stop strings
                **{} if penalty is None else {"repetition_penalty": penalty},
            )
        return stream.stopped

    def _stream(self, job: Job, before: list[int], settings: dict[str, Any]) -> TextStream:
        tokenizer, stops = self._tokenizer, [*stop_strings(settings, self._label), *job.stop]
        added = tokenizer.added_tokens_decoder.items()
        special = {number: token.content for number, token in added if token.special}
        hidden = hidden_tokens(special, stops, has_tools=bool(job.tools))
        return TextStream(tokenizer.decode, before, hidden, self._stop_tokens(), stops)


def _kernel(model: Any) -> str:
    weights = (weight for weight in model.parameters() if isinstance(weight, LazyWeight))
    if types := set().union(*(weight.source.packed_types for weight in weights)):
        return f"{native.isa()} ({', '.join(sorted(types))})"
    return f"torch ({str(model.dtype).removeprefix('torch.')})"
