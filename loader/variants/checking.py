"""Checking the variants that this CPU would map for a model."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ...format.container import Container, map_container
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.header import MODEL
from ...format.layouts import resolve_layout
from ...format.records import UNSET
from ...format.validation import check_data
from ..memory.file_bytes import FileBytes
from ..opening import needed_variant
from .cache import Cache


def cached_variants(model: Container, layout: str, cache: Cache) -> Iterator[tuple[str, bool]]:
    """Give the path of each variant that is cached, and whether it leaves the experts out."""
    experts = model.index.records["expert_layer"] != UNSET
    seen = set()
    for skipped in (None, experts) if model.header.kind == MODEL else ():
        if variant := needed_variant(FileBytes(model), resolve_layout(layout), skipped):
            with suppress(OSError):  # a cache that cannot be used holds nothing
                path = cache.path(cache.own_key(variant.key))
                if path not in seen and os.path.exists(path):
                    seen.add(path)
                    yield path, skipped is not None


def check_variants(model: Container) -> list[str]:
    """Check every byte of a model's cached variants, and give their paths."""
    paths = [path for path, _ in cached_variants(model, "auto", Cache())]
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
