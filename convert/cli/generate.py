"""The `generate` command."""

import json
import re
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, Unpack

import click

from ...format.errors import counted, printable
from ...format.lazy import needs_extra
from ...loader.variants.copies import as_container
from ...runtime.sampling import check_penalty
from ...runtime.text import checked_stops
from ..reports.runnable import with_fallback
from .engines import Engine, Job, Prompt, RuntimeEngine, Sampling, Setup
from .options import SIZE, GroupedCommand, option_group, read_text

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]+")  # all but tab and newline

_text, _sampling, _running = map(option_group, ("Text", "Sampling", "Running"))


def _tools(_: click.Context, __: click.Parameter, path: Path | None) -> Any:
    if path is None:
        return None
    try:
        tools = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise click.BadParameter(f"{path} is not JSON ({error})") from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise click.BadParameter(f"{path} must hold a list of JSON schemas, one for each tool")
    return tools


def _arguments(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    arguments = {}
    for name, equals, value in (pair.partition("=") for pair in given):
        if not (name and equals):
            raise click.BadParameter("give it as NAME=VALUE, such as enable_thinking=false")
        try:  # as text, Python's False would be true
            arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except (ValueError, RecursionError):
            arguments[name] = value
    return arguments


@click.command(cls=GroupedCommand)
@click.argument("file", type=click.Path())
@click.argument("prompt")
@_text(
    "-n",
    "--max-tokens",
    type=click.IntRange(min=1),
    default=128,
    show_default=True,
    help="Stop after this many new tokens.",
)
@_text(
    "--chat/--no-chat",
    default=None,
    help="Put PROMPT in the chat template. By default, if the model has one.",
)
@_text(
    "--stop",
    multiple=True,
    metavar="TEXT",
    help="End the text before this string. May be repeated.",
)
@_text(
    "--tools",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_tools,
    help="A JSON file with the schemas of the tools that the model may call.",
)
@_text(
    "--template-argument",
    "template_arguments",
    multiple=True,
    callback=_arguments,
    metavar="NAME=VALUE",
    help="A variable for the chat template, such as enable_thinking=false. May be repeated.",
)
@_sampling(
    "--temperature",
    type=click.FloatRange(min=0),
    default=0,
    metavar="T",
    help="Draw tokens at random, at this temperature. The default, 0, takes the best one.",
)
@_sampling("--top-k", type=click.IntRange(min=1), metavar="K", help="Draw from the best K tokens.")
@_sampling(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="P",
    help="Draw from the best tokens that together have this probability.",
)
@_sampling(
    "--min-p",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Draw from the tokens that have at least this share of the best one's probability.",
)
@_sampling(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    metavar="R",
    help="Above 1, it makes the tokens that are already in the text less likely.",
)
@_sampling("--seed", type=int, metavar="S", help="Draw the same tokens on every run.")
@_running(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="By default, the cores that this process may use.",
)
@_running(
    "--expert-budget",
    type=SIZE,
    metavar="SIZE",
    help="Read a mixture's experts through a cache of this size, such as 2G.",
)
def generate(
    file: str,
    prompt: str,
    max_tokens: int,
    chat: bool | None,
    stop: tuple[str, ...],
    tools: list[dict[str, Any]] | None,
    template_arguments: dict[str, Any],
    repetition_penalty: float | None,
    threads: int | None,
    expert_budget: int | None,
    **sampling: Unpack[Sampling],
) -> None:
    """Run the model in FILE on PROMPT.

    FILE is a converted file, or a GGUF file, which is converted once into the cache. The model's
    own generation settings apply. The text goes to stdout, and on a terminal the
    speeds go to stderr. Only a model that the runtime refuses needs torch.

    \b
    Examples:
      llama-convert generate q8.bin "Why is the sky blue?"
      llama-convert generate model.gguf "Tell a story." --temperature 0.8 --top-p 0.9 --seed 1
      llama-convert generate moe.bin "Once upon a time" --no-chat --expert-budget 2G
    """
    if not sampling["temperature"] and (
        sampling["top_k"] or sampling["top_p"] or sampling["min_p"]
    ):
        warnings.warn(
            "--top-k, --top-p and --min-p have no effect without --temperature", stacklevel=1
        )
    penalty, stops = check_penalty(repetition_penalty), checked_stops(stop)
    needs_template = "--tools" if tools else "--template-argument" if template_arguments else None
    if needs_template and chat is False:
        raise click.UsageError(f"{needs_template} is for the chat template; leave --no-chat out")

    def prepared(engine: Engine) -> tuple[Engine, Job, int]:
        if (flag := "--chat" if chat else needs_template) and not engine.has_chat_template:
            raise ValueError(f"{file}: it has no chat template; leave {flag} out")
        is_chat = engine.has_chat_template and chat is not False
        given: Prompt = [{"role": "user", "content": prompt}] if is_chat else prompt
        job = Job(given, max_tokens, sampling, penalty, stops, tools, template_arguments)
        return engine, job, len(engine.tokenize(job))

    setup = Setup(Path(file), threads, expert_budget)
    with ExitStack() as opened:
        engine, job, prompt_tokens = with_fallback(
            lambda: prepared(RuntimeEngine(setup)), lambda: prepared(_torch_engine(setup, opened))
        )
        _check_length(file, prompt_tokens, engine.context_length)
        click.echo(f"kernel: {engine.kernel}, {counted(engine.threads, 'thread')}", err=True)
        with _Output() as output:
            has_stopped = engine.run(job, output.write)
    report = output.report(prompt_tokens)
    if not has_stopped:
        report += f"; cut off by {'--max-tokens' if output.count == max_tokens else 'the context'}"
    if engine.expert_cache:
        stats = engine.expert_cache.stats
        report += f"; experts: {stats.hits} hits, {stats.misses} misses"
    click.echo(report, err=True)


def _torch_engine(setup: Setup, opened: ExitStack) -> Engine:
    with needs_extra("torch"):
        from .torch_engine import TorchEngine

        return TorchEngine(
            setup._replace(path=Path(opened.enter_context(as_container(setup.path))))
        )


def _check_length(file: str, prompt_tokens: int, context: int | None) -> None:
    if not prompt_tokens:
        raise click.UsageError("PROMPT is empty")
    if context and prompt_tokens >= context:
        raise ValueError(
            f"{file}: the prompt's {prompt_tokens} tokens fill the model's context of {context}; "
            "shorten it"
        )


class _Output:
    """Prints a model's text as it comes, and times it."""

    def __init__(self) -> None:
        self.count = self._first_count = 0
        self._start = self._first = self._last = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.count:
            click.echo()

    def write(self, text: str, count: int) -> None:
        self.count, self._last = count, time.perf_counter()
        if not self._first_count:
            self._first_count, self._first = count, self._last
        if sys.stdout.isatty():  # a model's output is as untrusted as its file
            click.echo(_CONTROL_CODES.sub(lambda run: printable(run[0]), text), nl=False)
        else:  # as bytes, so that neither click nor the locale changes it
            click.echo(text.encode(), nl=False)

    def report(self, prompt_tokens: int) -> str:
        report = f"{counted(self.count, 'token')} in {self._last - self._start:.2f} s"
        if not sys.stderr.isatty():
            return report
        report += f"; prompt of {prompt_tokens}: "
        report += f"{prompt_tokens / (self._first - self._start):.0f} tokens/s"
        if decoded := self.count - self._first_count:
            report += f"; decoding: {decoded / (self._last - self._first):.1f} tokens/s"
        return report
