"""The `warm` and `cache` commands."""

import json
import time
from pathlib import Path

import click

from ...format.container import map_container
from ...format.errors import FormatError, counted, printable
from ...format.header import MODEL
from ...format.inputs import parse_size
from ...format.specs import LAYOUTS
from ...loader.opening import Options, cached_variants, open_model
from ...loader.variants.cache import Cache, Cached, size_limit
from .options import size_text

_cache_dir = click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="The cache's folder, instead of LLAMA_CONVERT_CACHE or the user's cache folder.",
)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--layout",
    type=click.Choice(["native", *LAYOUTS]),
    default="native",
    show_default=True,
    help="The layout of the CPUs that will load it.",
)
@_cache_dir
def warm(file: Path, layout: str, cache_dir: Path | None) -> None:
    """Make the next load of FILE instant.

    Checks every byte, builds the variant for a CPU if it is missing or damaged, and reads the
    weights into the page cache.

    \b
    Examples:
      llama-convert warm model.bin
      llama-convert warm model.bin --layout avx2 --cache-dir /shared/cache
    """
    start = time.perf_counter()
    options = Options(layout, prefetch="wait", verify=True, cache_dir=cache_dir, require_cache=True)
    with open_model(file, options) as model:
        variants = cached_variants(model._container, options)
        for others in set(variants.values()) - {options}:
            open_model(file, others._replace(prefetch="none")).close()
        state = "needs no variant"
        if variants:
            state = f"has its {model.layout} variant in {Cache(cache_dir).folder}"
    click.echo(printable(f"{file} is warm and {state} ({time.perf_counter() - start:.2f} s)"))


@click.group()
def cache() -> None:
    """Look after the cache of per-CPU variants.

    \b
    Examples:
      llama-convert cache list
      llama-convert cache prune --max-size 20G
    """


@cache.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@_cache_dir
def list_variants(as_json: bool, cache_dir: Path | None) -> None:
    """List the variants, the most recently used first.

    \b
    Examples:
      llama-convert cache list
      llama-convert cache list --json
    """
    folder = _usable_cache(cache_dir)
    contents = folder.contents()
    if as_json:
        variants = [cached._asdict() | {"source": _source(cached)} for cached in contents]
        size = sum(cached.size for cached in contents)
        report = {"folder": folder.folder, "size": size, "limit": size_limit()}
        click.echo(json.dumps(report | {"variants": variants}, indent=2))
        return
    width = max((len(cached.key) for cached in contents), default=0)
    if contents:
        click.echo(f"{'variant':{width}}  {'size':>8}  {'last used':16}  built from")
    for cached in contents:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(cached.last_used))
        source = printable(_source(cached) or "(unreadable)")
        click.echo(f"{cached.key:{width}}  {_size(cached.size):>8}  {used}  {source}")
    click.echo(printable(f"{_count(contents)} in {folder.folder}; limit {_size(size_limit())}"))


@cache.command()
@click.option(
    "--max-size",
    type=parse_size,
    metavar="SIZE",
    help="Keep at most this much, such as 20G, instead of LLAMA_CONVERT_CACHE_SIZE.",
)
@click.option(
    "--all", "everything", is_flag=True, help="Keep nothing, not even the records of checks."
)
@_cache_dir
def prune(max_size: int | None, everything: bool, cache_dir: Path | None) -> None:
    """Remove debris and the least recently used variants.

    Variants that a running process has mapped are kept.

    \b
    Examples:
      llama-convert cache prune --max-size 20G
      llama-convert cache prune --all
    """
    if everything and max_size is not None:
        raise click.UsageError("give --all or --max-size, not both")
    limit = 0 if everything else size_limit() if max_size is None else max_size
    folder = _usable_cache(cache_dir)
    removed, kept = folder.prune(limit), folder.contents()
    over = sum(cached.size for cached in kept) > limit
    reason = ", in use or not yours to remove" if over else ""
    click.echo(f"removed {_count(removed)}; kept {_count(kept)}{reason}")


def _usable_cache(cache_dir: Path | None) -> Cache:
    folder = Cache(cache_dir)
    try:
        folder.contents()
    except OSError as error:
        raise OSError(
            f"cannot use the cache {folder.folder}: {error.strerror}; "
            "set LLAMA_CONVERT_CACHE to another folder"
        ) from error
    return folder


def _source(cached: Cached) -> str | None:
    try:
        container = map_container(cached.path)
        metadata = container.metadata()
    except (OSError, FormatError):
        return None
    if container.header.kind == MODEL:
        return f"a GGUF file of {metadata.get('general.name', 'a model')}"
    return str(metadata.get("source"))


def _count(variants: list[Cached]) -> str:
    return f"{counted(len(variants), 'variant')} ({_size(sum(c.size for c in variants))})"


def _size(size: int) -> str:
    return size_text(size, 1024)  # as the limit is written
