"""What quantising cost, measured by running two language models on one text."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...format.errors import FormatError
from ...format.lazy import needs_extra
from ...loader.packed import Floats
from ...runtime.decoder import Decoder
from ...runtime.network import NotFiniteError
from ..divergence import divergence
from .runnable import as_our_file, with_fallback

_WINDOW_TOKENS = 512  # each window is read without the ones before it
_REMEDY = "compare two conversions of one model"


class Quality(NamedTuple):
    tokens: int  # those that were predicted
    perplexity_a: float
    perplexity_b: float
    kl_divergence: float  # of B's predictions from A's: the mean, in nats
    top1_agreement: float  # the share of tokens at which both favour the same one


class _Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


class _Predictor(NamedTuple):
    logits: Callable[[list[int]], Floats]  # those that follow each token of a window
    vocabulary_size: int
    context_length: int | None
    tokenizer: _Tokenizer | None


def compare_on_text(
    a: str, b: str, text: str, key_a: str | None = None, key_b: str | None = None
) -> Quality:
    """Run two sources of any format, with activations in float32."""
    with ExitStack() as stack:
        models = []
        for source, key in ((a, key_a), (b, key_b)):
            path = stack.enter_context(as_our_file(source, key=key))
            models.append(
                with_fallback(partial(_on_runtime, path, stack), partial(_in_torch, path))
            )
        tokens = _tokens([model.tokenizer for model in models], text, f"{a} and {b}")
        for source, model in zip((a, b), models, strict=True):
            if max(tokens) >= model.vocabulary_size:
                raise FormatError(f"{source}: the tokenizer has tokens that this model lacks")
        return _score(models[0], models[1], tokens)


def _on_runtime(path: Path, stack: ExitStack) -> _Predictor:
    decoder = stack.enter_context(Decoder(path))
    # Loading the tokenizer now raises in time for transformers to take over.
    has_tokenizer = decoder.text.has_tokenizer and decoder.text.tokenizer is not None

    def logits(tokens: list[int]) -> Floats:
        try:
            return decoder.context().feed(tokens, all_logits=True)
        except NotFiniteError:  # a ruined model is a result too
            return np.full((len(tokens), decoder.vocabulary_size), np.nan, np.float32)

    return _Predictor(
        logits,
        decoder.vocabulary_size,
        decoder.context_length,
        _Tokenizer(decoder.tokenize, decoder.detokenize) if has_tokenizer else None,
    )


def _in_torch(path: Path) -> _Predictor:
    with needs_extra("torch"):
        import torch

        from ...loader.torch.models import load_model
        from ...loader.torch.tokenizers import has_tokenizer, load_tokenizer

    model: Any = load_model(path, dtype=torch.float32)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise FormatError(
            f"{path}: a {type(model).__name__} does not predict the next token of a text; "
            "leave --text out"
        )

    @torch.inference_mode()
    def logits(tokens: list[int]) -> Any:
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    own: Any = load_tokenizer(path) if has_tokenizer(path) else None
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return _Predictor(
        logits,
        model.get_input_embeddings().weight.shape[0],
        length if length and length > 0 else None,
        None if own is None else _Tokenizer(partial(own.encode, verbose=False), own.decode),
    )


def _tokens(tokenizers: list[_Tokenizer | None], text: str, both: str) -> list[int]:
    present = list(filter(None, tokenizers))
    if not present:
        raise FormatError(f"{both} have no tokenizer; give a model's whole folder as one of them")
    first, last = present[0], present[-1]
    tokens = first.encode(text)
    if len(tokens) < 2:
        raise ValueError("the text is too short: it takes two tokens to predict one")
    if last is not first and last.encode(text) != tokens:
        problem = f"{both} split the text into different tokens"
        if last.decode(tokens) != first.decode(tokens):
            raise FormatError(f"{problem}; {_REMEDY}")
        warnings.warn(f"{problem} of one vocabulary; both get the first one's", stacklevel=1)
    return tokens


def _score(a: _Predictor, b: _Predictor, tokens: list[int]) -> Quality:
    window = min(filter(None, (_WINDOW_TOKENS, a.context_length, b.context_length)))
    count, totals = len(tokens) - 1, np.zeros(4)
    for start in range(0, count, window):
        end = min(start + window, count)
        logits_a, logits_b = a.logits(tokens[start:end]), b.logits(tokens[start:end])
        if logits_a.shape != logits_b.shape:
            raise FormatError(
                f"the models have vocabularies of {logits_a.shape[-1]} and {logits_b.shape[-1]} "
                f"tokens; {_REMEDY}"
            )
        rows = divergence(logits_a, logits_b)
        following = np.arange(end - start), tokens[start + 1 : end + 1]
        losses = rows.log_total_a - logits_a[following], rows.log_total_b - logits_b[following]
        totals += np.sum([*losses, rows.kl, rows.agrees], axis=1)
    loss_a, loss_b, kl, agreement = (totals / count).tolist()
    if np.isnan(kl):
        warnings.warn("some logits are not finite: activations overflow", stacklevel=1)
    with np.errstate(over="ignore"):  # a ruined model's is infinite
        perplexity_a, perplexity_b = np.exp([loss_a, loss_b]).tolist()
    return Quality(count, perplexity_a, perplexity_b, kl, agreement)
