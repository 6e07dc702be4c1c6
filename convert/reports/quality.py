"""What quantising cost, measured by running language models on one text."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from ...format import gguf
from ...format.checked import caching_in
from ...format.errors import FormatError
from ...format.header import MAGIC
from ...format.lazy import needs_extra
from ...loader.packed import Floats
from ...loader.variants.copies import starts_with
from ...runtime.decoder import Decoder
from ...runtime.network import NotFiniteError
from ..divergence import Doubles, divergence
from .runnable import as_our_file, with_fallback

WINDOW_TOKENS = 512  # each window is read without the ones before it
_STEP_TOKENS = 128  # whose logits are in memory at once
_KEPT_BYTES = 4 << 30  # of the original's logits on the disk; a longer text is scored in parts
_REMEDY = "compare conversions of one model"

Advance = Callable[[float], object]  # is told how many more tokens some model has read


class Quality(NamedTuple):
    tokens: int  # those that were predicted
    perplexity_a: float
    perplexity_b: float
    kl_divergence: float  # of B's predictions from A's: the mean, in nats
    top1_agreement: float  # the share of tokens at which both favour the same one
    kl_standard_error: float  # of that mean, taking the tokens as independent
    kl_99th_percentile: float

    @classmethod
    def of(cls, rows: Doubles) -> "Quality":
        """Sum up what `Reference.compare` returns."""
        loss_a, loss_b, kl, agrees = rows
        if np.isnan(kl).any():
            warnings.warn("some logits are not finite: activations overflow", stacklevel=1)
        with np.errstate(all="ignore"):  # a ruined model's perplexity is infinite
            means = np.exp(loss_a.mean()), np.exp(loss_b.mean()), kl.mean(), agrees.mean()
            spread = kl.std() / np.sqrt(max(len(kl) - 1, 1)), np.percentile(kl, 99)
        return cls(len(kl), *map(float, (*means, *spread)))


class _Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


class _Predictor(NamedTuple):
    label: str
    logits: Callable[[list[int]], Iterator[Floats]]  # after each token of a window, in steps
    vocabulary_size: int
    context_length: int | None
    tokenizer: _Tokenizer | None


def compare_on_text(
    a: str,
    others: Sequence[str],
    text: str,
    key_a: str | None = None,
    key_b: str | None = None,
    *,
    progress: bool = False,
) -> list[Quality]:
    """Score sources of any format against `a`, whose logits are computed once.

    However many there are, at most three are open or have a temporary copy at a time.
    """
    with ExitStack() as stack:
        original = stack.enter_context(predictor(a, key_a))
        # The first stays open. It can lend its tokenizer, and shows a mismatch before any work.
        first = stack.enter_context(predictor(others[0], key_b))
        tokens = _tokens(original, first, text)
        windows = split(tokens, original.context_length, first.context_length)
        advance = stack.enter_context(
            progress_bar("scoring", (len(tokens) - 1) * (1 + len(others)), progress)
        )
        at_once = max(_KEPT_BYTES // (4 * original.vocabulary_size * WINDOW_TOKENS), 1)
        at_once = at_once if others[1:] else 1
        rows: list[list[Doubles]] = [[] for _ in others]
        for start in range(0, len(windows), at_once):
            with tempfile.TemporaryFile() as file:
                reference = Reference(windows[start : start + at_once], file)
                reference.compute(original, advance)
                rows[0].append(reference.compare(first, advance))
                for other, its_rows in zip(others[1:], rows[1:], strict=True):
                    with predictor(other, key_b) as model:
                        if not start:
                            _tokens(original, model, text, first)
                        its_rows.append(reference.compare(model, advance))
    return [Quality.of(np.concatenate(parts, axis=1)) for parts in rows]


@contextmanager
def progress_bar(title: str, steps: int, wanted: bool) -> Iterator[Advance]:
    """Show the time that is left, on a terminal."""
    layout = "{l_bar}{bar}| [{elapsed}<{remaining}]"
    hidden = None if wanted else True  # with None, tqdm asks whether it has a terminal
    with tqdm(desc=title, total=steps, bar_format=layout, leave=False, disable=hidden) as bar:
        yield bar.update


def split(tokens: list[int], *context_lengths: int | None) -> list[list[int]]:
    """Cut a text into windows. Each ends with the next one's first token, which it predicts."""
    size = min(filter(None, (WINDOW_TOKENS, *context_lengths)))
    return [tokens[start : start + size + 1] for start in range(0, len(tokens) - 1, size)]


class Reference:
    """The original's logits for some windows, which lie in `file` as float32."""

    def __init__(self, windows: list[list[int]], file: BinaryIO) -> None:
        self._windows, self._file = windows, file
        self.tokens = sum(len(window) - 1 for window in windows)

    def compute(self, original: _Predictor, advance: Advance) -> None:
        for window in self._windows:
            for logits in original.logits(window[:-1]):
                self._file.write(np.ascontiguousarray(logits).data)
                advance(len(logits))
        self._file.flush()

    def compare(self, model: _Predictor, advance: Advance) -> Doubles:
        """Return (4, tokens): each model's loss, the KL divergence, and whether they agree."""
        width = self._file.seek(0, 2) // (4 * self.tokens)
        self._file.seek(0)
        rows = []
        for window in self._windows:
            following = np.array(window[1:])
            for b in model.logits(window[:-1]):
                if b.shape[1] != width:
                    raise FormatError(
                        f"{model.label}: the models have vocabularies of {width} and "
                        f"{b.shape[1]} tokens; {_REMEDY}"
                    )
                a = np.fromfile(self._file, np.float32, b.size).reshape(b.shape)
                found, chosen = divergence(a, b), (np.arange(len(b)), following[: len(b)])
                losses = found.log_total_a - a[chosen], found.log_total_b - b[chosen]
                rows.append(np.array([*losses, found.kl, found.agrees]))
                following = following[len(b) :]
                advance(len(b))
        return np.concatenate(rows, axis=1)


@contextmanager
def predictor(
    source: str, key: str | None = None, *, scratch: Path | None = None, threads: int | None = None
) -> Iterator[_Predictor]:
    """Open a model of any format. Its copies go under `scratch`, and not into the user's cache."""
    with ExitStack() as stack:
        with ExitStack() as opening:
            if scratch or not starts_with(source, MAGIC):
                # Windows cannot delete a file that is still mapped.
                cache = tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
                opening.enter_context(caching_in(stack.enter_context(cache)))

            def our_file() -> Path:
                return stack.enter_context(as_our_file(source, key=key))

            is_gguf = starts_with(source, gguf.MAGIC) and key is None  # the runtime opens these
            path = Path(source) if is_gguf else our_file()
            model = with_fallback(
                partial(_on_runtime, path, source, threads, stack),
                lambda: _in_torch(our_file() if is_gguf else path, source),
            )
        yield model


def _on_runtime(path: Path, label: str, threads: int | None, stack: ExitStack) -> _Predictor:
    decoder = stack.enter_context(Decoder(path, threads=threads))
    # Loading the tokenizer now raises in time for transformers to take over.
    has_tokenizer = decoder.text.has_tokenizer and decoder.text.tokenizer is not None

    def logits(tokens: list[int]) -> Iterator[Floats]:
        context = decoder.context()
        for start in range(0, len(tokens), _STEP_TOKENS):
            step = tokens[start : start + _STEP_TOKENS]
            try:
                yield context.feed(step, all_logits=True)
            except NotFiniteError:  # a ruined model is a result too
                yield np.full((len(tokens) - start, decoder.vocabulary_size), np.nan, np.float32)
                return

    return _Predictor(
        label,
        logits,
        decoder.vocabulary_size,
        decoder.context_length,
        _Tokenizer(decoder.tokenize, decoder.detokenize) if has_tokenizer else None,
    )


def _in_torch(path: Path, label: str) -> _Predictor:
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

    def logits(tokens: list[int]) -> Iterator[Floats]:
        with torch.inference_mode():
            found = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        yield found.numpy()

    own: Any = load_tokenizer(path) if has_tokenizer(path) else None
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return _Predictor(
        label,
        logits,
        model.get_input_embeddings().weight.shape[0],
        length if length and length > 0 else None,
        None if own is None else _Tokenizer(partial(own.encode, verbose=False), own.decode),
    )


def _tokens(a: _Predictor, b: _Predictor, text: str, lender: _Predictor | None = None) -> list[int]:
    """Return the first tokenizer's ids, having checked that they mean the same to both models."""
    both = f"{a.label} and {b.label}"
    present = [model.tokenizer for model in (a, lender or a, b) if model.tokenizer]
    if not present:
        raise FormatError(f"{both} have no tokenizer; give a model's whole folder as one of them")
    first, last = present[0], b.tokenizer or present[0]
    tokens = first.encode(text)
    if len(tokens) < 2:
        raise ValueError("the text is too short: it takes two tokens to predict one")
    if last is not first and last.encode(text) != tokens:
        problem = f"{both} split the text into different tokens"
        if last.decode(tokens) != first.decode(tokens):
            raise FormatError(f"{problem}; {_REMEDY}")
        warnings.warn(f"{problem} of one vocabulary; both get the first one's", stacklevel=1)
    for model in (a, b):
        if max(tokens) >= model.vocabulary_size:
            raise FormatError(f"{model.label}: the tokenizer has tokens that this model lacks")
    return tokens
