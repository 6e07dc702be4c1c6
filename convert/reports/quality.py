"""What quantising cost, measured by running two language models on one text."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...format.errors import FormatError
from ...format.extras import needs_extra
from ...format.header import MAGIC
from ..conversion import convert

if TYPE_CHECKING:
    from torch import Tensor

_WINDOW_TOKENS = 512  # each window is read without the ones before it


class Quality(NamedTuple):
    tokens: int  # those that were predicted
    perplexity_a: float
    perplexity_b: float
    kl_divergence: float  # of B's predictions from A's: the mean, in nats
    top1_agreement: float  # the share of tokens at which both favour the same one


def compare_on_text(
    a: str, b: str, text: str, key_a: str | None = None, key_b: str | None = None
) -> Quality:
    """Run two sources of any format in float32."""
    with needs_extra("torch"):
        import torch

        from ...loader.torch import load_model

    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        files = _ours(a, key_a, Path(scratch, "a")), _ours(b, key_b, Path(scratch, "b"))
        try:
            models = [load_model(file, dtype=torch.float32) for file in files]
            tokens = _tokens(files, text)
        except FormatError as error:  # name what the user gave, not its scratch copy
            message = str(error).replace(files[0], a).replace(files[1], b)
            raise FormatError(message) from None
        for source, model in zip((a, b), models, strict=True):
            _check_model(source, model, tokens)
        with torch.inference_mode():
            return _score(models[0], models[1], torch.tensor(tokens))


def _ours(source: str, key: str | None, scratch: Path) -> str:
    if Path(source).is_file():
        with open(source, "rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                return source
    convert(source, scratch, layout="native", key=key, progress=True)
    return str(scratch)


def _tokens(files: tuple[str, str], text: str) -> list[int]:
    from ...loader.torch.tokenizers import has_tokenizer, load_tokenizer

    # If neither has one, loading the first says so.
    holders = list(filter(has_tokenizer, files)) or files[:1]
    first, *others = (load_tokenizer(file)(text, verbose=False)["input_ids"] for file in holders)
    if any(tokens != first for tokens in others):
        raise FormatError(
            f"{files[0]} and {files[1]} split the text into different tokens; compare two "
            "conversions of one model"
        )
    if len(first) < 2:
        raise ValueError("the text is too short: it takes two tokens to predict one")
    return list(first)


def _check_model(source: str, model: Any, tokens: list[int]) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise FormatError(
            f"{source}: a {type(model).__name__} does not predict the next token of a text; "
            "leave --text out"
        )
    if max(tokens) >= model.get_input_embeddings().weight.shape[0]:
        raise FormatError(f"{source}: the tokenizer has tokens that this model lacks")


def _score(model_a: Any, model_b: Any, tokens: "Tensor") -> Quality:
    limits = (
        getattr(model.config.get_text_config(), "max_position_embeddings", None)
        for model in (model_a, model_b)
    )
    window = min([_WINDOW_TOKENS, *(limit for limit in limits if limit and limit > 0)])
    loss_a = loss_b = divergence = agreed = 0.0
    for inputs, following in zip(tokens[:-1].split(window), tokens[1:].split(window), strict=True):
        log_a, log_b = (
            model(input_ids=inputs[None], use_cache=False).logits[0].log_softmax(-1)
            for model in (model_a, model_b)
        )
        if log_a.shape != log_b.shape:
            raise FormatError(
                f"the models have vocabularies of {log_a.shape[-1]} and {log_b.shape[-1]} tokens; "
                "compare two conversions of one model"
            )
        loss_a -= log_a.gather(-1, following[:, None]).sum().item()
        loss_b -= log_b.gather(-1, following[:, None]).sum().item()
        agreed += (log_a.argmax(-1) == log_b.argmax(-1)).sum().item()
        chances = log_a.exp()
        divergence += (chances * (log_a - log_b)).where(chances != 0, 0).sum().item()
    count = len(tokens) - 1
    with np.errstate(over="ignore"):  # a ruined model's is infinite
        perplexity_a, perplexity_b = np.exp([loss_a / count, loss_b / count]).tolist()
    return Quality(count, perplexity_a, perplexity_b, divergence / count, agreed / count)
