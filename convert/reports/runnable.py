"""Getting a model of any format to run: as one of our files, on the runtime or else in torch."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from ...format.errors import FormatError
from ...format.extras import MissingExtraError
from ...format.header import MAGIC
from ...loader.variants.copies import cached_conversion
from ...models.errors import UnsupportedModelError
from ...models.tokenizers.vocabulary import UnsupportedTokenizerError

Result = TypeVar("Result")


def starts_with(source: str, magic: bytes) -> bool:
    if not os.path.isfile(source):
        return False
    with open(source, "rb") as file:
        return file.read(len(magic)) == magic


@contextmanager
def as_our_file(source: str, *, key: str | None = None, keep: bool = False) -> Iterator[Path]:
    """Convert any other format, losslessly: once, if it is to be kept in the cache and can be.

    Errors in the block name what the user gave, not its copy.
    """
    if starts_with(source, MAGIC):
        yield Path(source)
        return

    def build(path: Path) -> None:
        from ..conversion import convert

        convert(source, path, layout="native", key=key, progress=True)

    with ExitStack() as stack:
        path = None
        try:
            path = stack.enter_context(cached_conversion(source, build)) if keep else None
        except OSError as error:
            warnings.warn(
                f"the cache cannot keep a converted copy of {source} ({error.strerror}), so each "
                "run converts it again; set LLAMA_CONVERT_CACHE to another folder",
                stacklevel=1,
            )
        if path is None:
            # Windows cannot delete a file that is still mapped.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            build(path := Path(scratch, "copy.bin"))
        try:
            yield path
        except ValueError as error:
            if str(path) not in str(error):
                raise
            raise FormatError(str(error).replace(str(path), source)) from None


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
