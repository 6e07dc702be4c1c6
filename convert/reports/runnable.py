"""Getting a model of any format to run: as one of our files, on the runtime or else in torch."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ...format.errors import FormatError
from ...format.header import MAGIC
from ...format.lazy import MissingExtraError
from ...loader.variants.copies import named_as, starts_with
from ...models.tokenizers.vocabulary import UnsupportedTokenizerError
from ...models.values import UnsupportedModelError

Result = TypeVar("Result")


@contextmanager
def as_our_file(source: str, *, key: str | None = None) -> Iterator[Path]:
    """Convert any other format, losslessly, into the temporary folder.

    Errors in the block name what the user gave, not its copy.
    """
    if starts_with(source, MAGIC):
        yield Path(source)
        return

    from ..conversion import convert

    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        convert(source, path := Path(scratch, "copy.bin"), layout="native", key=key, progress=True)
        with named_as(path, source):
            yield path


def with_fallback(on_runtime: Callable[[], Result], in_torch: Callable[[], Result]) -> Result:
    """Open a model in transformers if, and only if, the runtime lacks something that it needs."""
    try:
        return on_runtime()
    except (UnsupportedModelError, UnsupportedTokenizerError) as refusal:
        try:
            return in_torch()
        except MissingExtraError:
            raise FormatError(
                f"{refusal}. transformers may run it: pip install 'llama-convert[torch]'"
            ) from None
