"""The `generate` command."""

import time
from pathlib import Path
from typing import Any

import click

from ... import native
from ...format.errors import FormatError, printable
from ...format.extras import needs_extra
from ...loader.memory.sizes import parse_size


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("prompt")
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(min=1),
    default=128,
    show_default=True,
    help="Stop after this many new tokens.",
)
@click.option(
    "--chat/--no-chat",
    default=None,
    help="Put PROMPT in the chat template. By default, if the model has one.",
)
@click.option(
    "--expert-budget",
    type=parse_size,
    metavar="SIZE",
    help="Read a mixture's experts through a cache of this size, such as 2G.",
)
def generate(
    file: Path, prompt: str, max_tokens: int, chat: bool | None, expert_budget: int | None
) -> None:
    """Run the model in FILE on PROMPT, taking the likeliest token each time.

    The text goes to stdout; the kernel and the speed go to stderr.

    \b
    Examples:
      llama-convert generate q8.bin "Why is the sky blue?"
      llama-convert generate moe.bin "Once upon a time" --no-chat --expert-budget 2G
    """
    with needs_extra("torch"):
        import torch

        from ...loader.torch import load_model, load_tokenizer
        from ...loader.torch.settings import as_format_error, quietly
        from .generate_in_torch import Streamer

    tokenizer: Any = load_tokenizer(file)
    model: Any = load_model(file, expert_budget=expert_budget)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise FormatError(
            f"{file}: a {type(model).__name__} does not generate text from text; run it with "
            "load_model"
        )
    if chat and not tokenizer.chat_template:
        raise FormatError(f"{file}: it has no chat template; leave --chat out")
    if tokenizer.chat_template and chat is not False:
        with as_format_error(str(file), "chat template"):
            messages = [{"role": "user", "content": prompt}]
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    else:
        encoded = tokenizer(prompt, verbose=False)
    tokens = torch.tensor([encoded["input_ids"]])
    limit = min(max_tokens, _room(file, model, tokens.shape[1]))

    click.echo(f"kernel: {_kernel(model)}, {torch.get_num_threads()} threads", err=True)
    streamer = Streamer(tokenizer)
    start = time.perf_counter()
    with torch.inference_mode(), quietly():
        model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=limit,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            streamer=streamer,
        )
    seconds = time.perf_counter() - start
    report = f"{streamer.count} tokens in {seconds:.2f} s ({streamer.count / seconds:.1f} tokens/s)"
    if model.expert_cache:
        stats = model.expert_cache.stats
        report += f"; experts: {stats.hits} hits, {stats.misses} misses"
    click.echo(report, err=True)


def _room(file: Path, model: Any, prompt_tokens: int) -> float:
    """Count the tokens that the model's context has left."""
    if not prompt_tokens:
        raise click.UsageError("PROMPT is empty")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not context or context < 0:
        return float("inf")
    if prompt_tokens >= context:
        raise ValueError(
            f"{printable(str(file))}: the prompt's {prompt_tokens} tokens fill the model's "
            f"context of {context}; shorten it"
        )
    return int(context) - (1 if model.config.is_encoder_decoder else prompt_tokens)


def _kernel(model: Any) -> str:
    from ...loader.torch.lazy import LazyWeight

    weights = (weight for weight in model.parameters() if isinstance(weight, LazyWeight))
    if types := set().union(*(weight.source.packed_types for weight in weights)):
        return f"{native.isa()} ({', '.join(sorted(types))})"
    return f"torch ({str(model.dtype).removeprefix('torch.')})"
