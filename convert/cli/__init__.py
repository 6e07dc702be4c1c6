"""The `llama-convert` command."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import click

from ..version import VERSION

_INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"  # read once, when numpy is imported


class _Place(NamedTuple):
    module: str
    function: str
    needs_blas: bool = True
    error_status: int = 1


_PLACES = {
    "convert": _Place("conversion", "convert_command"),
    "package": _Place("packaging", "package"),
    "inspect": _Place("describe", "inspect"),
    "verify": _Place("describe", "verify", needs_blas=False),
    "diff": _Place("compare", "diff", error_status=2),  # 1 says that the models differ
    "warm": _Place("cache", "warm"),
    "cache": _Place("cache", "cache"),
    "generate": _Place("generate", "generate", needs_blas=False),
}


class _ImportedOnUse(UserDict[str, Any]):
    """Holds each command as a `_Place`, so that one starts without the others' imports."""

    def __getitem__(self, name: str) -> Any:
        module, function, needs_blas, _ = self.data[name]
        with quick_imports(needs_blas=needs_blas):
            return getattr(import_module(f".{module}", __name__), function)


class _Commands(click.Group):
    """Converts unless the first word is a command, and reports failures in one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own_options = {name for option in self.get_params(ctx) for name in option.opts}
        if args and args[0] not in self.commands and args[0] not in own_options:
            self._check_spelling(ctx, args[0])
            args = ["convert", *args]
        return super().parse_args(ctx, args)

    def _check_spelling(self, ctx: click.Context, word: str) -> None:
        """Take a bare word that names no file, and is close to a command, for a mistyped one."""
        if word.isalpha() and not os.path.lexists(word):
            from difflib import get_close_matches

            for nearest in get_close_matches(word.lower(), self.commands, n=1):
                ctx.fail(f"'{word}' is neither a command nor a file. Did you mean '{nearest}'?")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from .options import write_option_groups

        write_option_groups(self.commands["convert"], ctx, formatter)
        super().format_options(ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        atexit.register(gc.freeze)  # spares a last collection of every imported object
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # a name may be beyond the console's code page
                stream.reconfigure(errors="backslashreplace")
        try:
            with _terminating_cleanly(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (OSError, ValueError, ImportError, MemoryError) as error:
            click.ClickException(_printable(_explain(error))).show()
            ctx.exit(_PLACES[ctx.invoked_subcommand or "convert"].error_status)
        except KeyboardInterrupt:
            with suppress(OSError):  # the terminal may be gone
                click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _printable(text: str) -> str:
    from ...format.errors import printable

    return printable(text)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {_printable(str(message))}", err=True)


@contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """Treat a scheduler's SIGTERM and a closed terminal like Ctrl-C, so no partial output stays."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as stack:
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)  # Windows has no SIGHUP
            if number and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        yield


@click.group(
    "llama-convert",
    cls=_Commands,
    commands=_ImportedOnUse(_PLACES),
    subcommand_metavar="IN OUT | COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="llama-convert")
def main() -> None:
    """Convert, quantise and run models for CPUs, without torch.

    IN is a file, a folder or hf://org/name, and is recognised by its content.

    \b
    Examples:
      llama-convert in.pth out.bin
      llama-convert model-folder q8.bin --dtype q8_0
      llama-convert model-folder q4.gguf --dtype q4_k_m --calibrate builtin
      llama-convert package model-folder release
      llama-convert q4.gguf new-folder --to hf
      llama-convert generate q8.bin "Why is the sky blue?"
    """


@contextmanager
def quick_imports(*, needs_blas: bool) -> Iterator[None]:
    """Surround a command's imports. A program that already uses numpy is left as it is."""
    with ExitStack() as afterwards:
        if "numpy" not in sys.modules:
            if gc.isenabled():  # modules last for ever, so searching them for garbage is in vain
                gc.disable()
                afterwards.callback(gc.enable)
                afterwards.callback(gc.freeze)
            # OpenBLAS's new threads spin for a while, on the cores that the prompt needs.
            if not needs_blas and _BLAS_THREADS not in os.environ:
                os.environ[_BLAS_THREADS] = "1"
                afterwards.callback(os.environ.pop, _BLAS_THREADS)
        yield
