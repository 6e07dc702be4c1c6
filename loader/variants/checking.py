"""Checking the variants that this CPU would map for a model."""

import os
from contextlib import suppress
from itertools import product

from ...format.container import Container, map_container
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.header import MODEL
from ...format.layouts import resolve_layout
from ...format.records import UNSET
from ...format.validation import check_data
from ..memory.file_bytes import FileBytes
from ..opening import Options, needed_variant
from .cache import Cache


def cached_variants(model: Container, options: Options) -> dict[str, Options]:
    """Give the path of each variant that is cached, with the options under which it is mapped.

    A model can have several for one layout: an expert budget and `writable` each leave some out.
    """
    if model.header.kind != MODEL:
        return {}
    cache, layout = Cache(options.cache_dir), resolve_layout(options.layout)
    experts = model.index.records["expert_layer"] != UNSET
    found: dict[str, Options] = {}
    for skips, forms in product((False, True), (True, False)):
        skipped = experts if skips else None
        if variant := needed_variant(FileBytes(model), layout, skipped, kernel_forms=forms):
            with suppress(OSError):  # a cache that cannot be used holds nothing
                if os.path.exists(path := cache.path(cache.own_key(variant.key))):
                    found.setdefault(path, options._replace(skip_experts=skips, kernel_forms=forms))
    return found


def check_variants(model: Container) -> list[str]:
    """Check every byte of a model's cached variants, and give their paths."""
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
