"""Opening a model: its file, the variant for this CPU, and how their bytes get into memory."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..format.checked import cache_folder
from ..format.container import Container, StrPath, map_container
from ..format.dtypes import Array
from ..format.errors import FETCH_AGAIN, FormatError, printable
from ..format.header import MODEL
from ..format.index import UNSET
from ..format.specs import ROW_MAJOR, kernel_form_tiling, resolve_layout
from ..format.validation import Checks, check_data
from ..native import system
from .file_bytes import FileBytes, MappedFile, Span, lend_buffer
from .model import Model, VariantTensors
from .prefetch import WORTH_A_THREAD_BYTES
from .prefetch import prefetch as start_prefetch
from .variants.cache import Cache
from .variants.variant import Variant

if TYPE_CHECKING:
    from multiprocessing.shared_memory import SharedMemory


_CHOICES = {
    "reorder": ("cache", "memory"),
    "io": ("mmap", "read", "direct"),
    "prefetch": ("auto", "wait", "none"),
}
_CALLER_OF_LOAD = 4  # as a warning's stack level
_unusable_folders: set[str] = set()  # those already warned of


class Options(NamedTuple):
    """The arguments of `load`, and a few more for the rest of this package."""

    layout: str = "auto"
    reorder: str = "cache"
    io: str = "mmap"
    prefetch: str = "auto"
    lock: bool = False
    writable: bool = False
    verify: bool = False
    cache_dir: StrPath | None = None
    # Leave experts to an ExpertCache: never prefetch, lock, reorder or cache them, and check them
    # only as far as the content id needs. They are still handed out, in the file's own layout, but
    # for their shapes only: where the file cannot be mapped, their bytes are never read.
    skip_experts: bool = False
    require_cache: bool = False  # raise OSError rather than reorder in memory
    kernel_forms: bool = True  # multiply GGUF's blocks from a reordered copy


def load(
    source: "StrPath | system.Buffer | SharedMemory",
    layout: str = "auto",
    reorder: Literal["cache", "memory"] = "cache",
    io: Literal["mmap", "read", "direct"] = "mmap",
    prefetch: Literal["auto", "wait", "none"] = "auto",
    lock: bool = False,
    writable: bool = False,
    verify: bool = False,
    cache_dir: StrPath | None = None,
) -> Model:
    """Open a converted model from a path, or from any buffer without copying it.

    layout: the order for packed tensors; "auto" is this CPU's.
    reorder: where they go if the file has another order: "cache" is a file that is built once and
        shared by all processes, "memory" is private and writes nothing.
    io: "mmap" shares the page cache; "read" and "direct" (which bypasses it) read private copies.
    prefetch: "auto" reads a cold mapping in the background if it fits in memory; "wait" returns
        only when it is all in; "none" leaves it to page faults.
    lock: keep the tensors in physical memory.
    writable: allow writes to tensors. Pages stay shared until written, and no file ever changes.
        So that products see those writes, k-quants and the like then get no reordered copy.
    verify: check every byte now, the cached variant's too, even if they were checked before.
    cache_dir: the cache's folder, instead of LLAMA_CONVERT_CACHE or the user's cache folder.

    A damaged or foreign file raises FormatError. Weights that have not been checked before are
    checked by the time that they are taken from the model, so that can raise it too.
    """
    options = Options(
        layout, reorder, io, prefetch, lock, writable, verify, cache_dir, kernel_forms=not writable
    )
    return open_model(source, options)


def open_model(
    source: "StrPath | system.Buffer | SharedMemory",
    options: Options,
    content_id: bytes | None = None,
) -> Model:
    """Do the work of `load`, refusing the file unless it has `content_id`, if that is given.

    An adapter that runs experts through an ExpertCache passes `Options(skip_experts=True)`.
    `writable` covers the variant too: both files are mapped copy-on-write.
    """
    for name, choices in _CHOICES.items():
        if (value := getattr(options, name)) not in choices:
            raise ValueError(f"unknown {name} {value!r}; use {', '.join(choices)}")
    layout = resolve_layout(options.layout)
    with ExitStack() as files:
        cache = cache_folder(options.cache_dir)
        file = _open_source(source, options, cache)
        files.callback(file.close)
        container = file.container
        if content_id not in (None, container.header.content_id):
            raise FormatError(
                f"{container.label}: the file was replaced by another model after this one was "
                "loaded; load it again and pass that to the workers"
            )
        skipped = container.index.records["expert_layer"] != UNSET if options.skip_experts else None
        wanted = None if skipped is None else ~skipped
        if not options.verify:
            file.plan_first_check(wanted)
        elif skipped is None:
            file.fill(file.spans())
            check_data(container)
        else:
            file.checks = Checks(container, wanted)

        variant = reordered = None
        if recipe := needed_variant(file, layout, skipped, kernel_forms=options.kernel_forms):
            variant, reordered = _obtain(recipe, options, cache)
            files.callback(variant.close)
            file.check_id()  # the variant was found by it
            if not file.is_whole:
                reordered = reordered._replace(source_is_readable=False)
            wanted = ~recipe.reordered if wanted is None else wanted & ~recipe.reordered
        needed = [(file, file.spans(wanted))]
        if variant:
            needed.append((variant, variant.spans()))

        if _reads_ahead(options) or not file.is_whole:
            file.plan_cold_check(needed[0][1], wanted)
        checks_now = bool(file.checks) and not _checks_can_wait(file, options, bool(variant))
        for holder, spans in needed:
            holder.fill(spans)
        mapped = [(i, spans) for i, spans in needed if isinstance(i, MappedFile) and i.mapped]
        reading = None
        if options.prefetch != "none":
            wait = options.prefetch == "wait" or options.lock or checks_now
            reading = start_prefetch(mapped, wait=wait)
        if checks_now:
            file.finish_checks(wanted)
        if options.lock:
            _lock(needed, container.label)

    reopen = None
    if isinstance(source, str | os.PathLike):
        if options.cache_dir:
            options = options._replace(cache_dir=_anchored(os.path.expanduser(options.cache_dir)))
        reopen = open_model, (_anchored(source), options, container.header.content_id)
    return Model(container, reordered, reading, reopen, file.checks)


def _reads_ahead(options: Options) -> bool:
    return options.prefetch != "none" or options.io != "mmap" or options.lock


def _checks_can_wait(file: FileBytes, options: Options, has_variant: bool) -> bool:
    """Return whether to check each tensor only when it is prefetched or taken."""
    if options.skip_experts or options.lock or options.prefetch == "wait" or not file.is_whole:
        return False
    is_large = file.container.header.file_size >= WORTH_A_THREAD_BYTES
    return options.prefetch == "none" or (is_large and not has_variant)


def _anchored(path: StrPath) -> str:
    # Not abspath, which would fold ".." into a symbolic link's name.
    return os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _open_source(
    source: "StrPath | system.Buffer | SharedMemory", options: Options, cache: str
) -> FileBytes:
    if isinstance(source, str | os.PathLike):
        writes = options.reorder == "cache"
        return MappedFile(
            source, options.io, writable=options.writable, cache=cache, writes_cache=writes
        )
    try:
        view = system.byte_view(getattr(source, "buf", source))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"cannot load from {type(source).__name__}; give a path or a contiguous buffer"
        ) from None
    return lend_buffer(view, writable=options.writable)


def needed_variant(
    file: FileBytes, layout: str, skipped: Array | None, *, kernel_forms: bool = True
) -> Variant | None:
    """Describe the variant that `layout` needs, if any tensor changes."""
    index = file.container.index
    retiles = layout != file.container.header.layout
    kernel_forms = kernel_forms and kernel_form_tiling(layout) != ROW_MAJOR
    changes = [
        retiles if spec.dtype.in_planes else kernel_forms and spec.has_kernel_form
        for spec in index.specs
    ]
    if not any(changes):
        return None
    every = np.array(changes)[index.records["spec"]]
    reordered = every if skipped is None else every & ~skipped
    count = np.count_nonzero(reordered)
    partial = bool(count < np.count_nonzero(every))
    return Variant(file, reordered, layout, partial=partial) if count else None


def _obtain(recipe: Variant, options: Options, folder: str) -> tuple[FileBytes, VariantTensors]:
    if options.reorder == "cache":
        cache = Cache(folder)
        try:
            return cache.fetch(
                recipe,
                options.io,
                writable=options.writable,
                verify=options.verify,
                reads_ahead=_reads_ahead(options),
            )
        except OSError as error:
            if error.filename == recipe.label:  # the model's own file is at fault
                raise
            problem = printable(f"cannot use the cache {cache.folder}: {error.strerror or error}")
            remedy = "set LLAMA_CONVERT_CACHE to another folder, or convert with --layout native"
            if options.require_cache:
                raise OSError(f"{problem}; {remedy}") from error
            if cache.folder not in _unusable_folders:
                _unusable_folders.add(cache.folder)
                warnings.warn(
                    f"{problem}. Reordering in private memory instead; to share one copy, {remedy}",
                    RuntimeWarning,
                    stacklevel=_CALLER_OF_LOAD,
                )
    return recipe.build_in_memory(writable=options.writable)


def _lock(needed: Sequence[tuple[FileBytes, Sequence[Span]]], label: str) -> None:
    try:
        for file, spans in needed:
            for start, stop in spans:
                system.lock_memory(file.container.bytes[start:stop].data)
    except OSError as error:
        total = sum(stop - start for _, spans in needed for start, stop in spans)
        raise OSError(
            error.errno, f"{printable(label)}: cannot lock {total:,} bytes: {error.strerror}"
        ) from None


def cached_variants(model: Container, options: Options) -> dict[str, Options]:
    """Return the path of each variant that is cached, with the options under which it is mapped.

    A model can have several for one layout: an expert budget and `writable` each leave some out.
    """
    if model.header.kind != MODEL:
        return {}
    cache, layout = Cache(options.cache_dir), resolve_layout(options.layout)
    experts = model.index.records["expert_layer"] != UNSET
    found: dict[str, Options] = {}
    for skips, reorders in product((False, True), (True, False)):
        skipped = experts if skips else None
        if variant := needed_variant(FileBytes(model), layout, skipped, kernel_forms=reorders):
            with suppress(OSError):  # a cache that cannot be used holds nothing
                if os.path.exists(path := cache.path(cache.own_key(variant.key))):
                    found.setdefault(
                        path, options._replace(skip_experts=skips, kernel_forms=reorders)
                    )
    return found


def check_variants(model: Container) -> list[str]:
    """Check every byte of a model's cached variants, and return their paths."""
    paths = list(cached_variants(model, Options()))
    for path in paths:
        try:
            check_data(map_container(path))
        except FormatError as error:
            problem = str(error).removesuffix(f"; {FETCH_AGAIN}")
            raise FormatError(
                f"{model.label}: the file is sound, but its cached variant is not ({problem}); "
                "rebuild that with `llama-convert warm`"
            ) from None
    return paths
