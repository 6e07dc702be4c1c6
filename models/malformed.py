"""A clear error from code that walks a file's JSON or metadata without checking each member."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from ..format.errors import FormatError

_SYMPTOMS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


@contextmanager
def raising_if_malformed(refusal: type[Exception], what: str) -> Iterator[None]:
    """Raise `refusal`, blaming `what`, when the block meets a missing or mistyped member."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        # The tokenizers library raises plain Exception.
        if not isinstance(error, _SYMPTOMS) and type(error) is not Exception:
            raise
        raise refusal(
            f"{what} is malformed ({type(error).__name__}: {error!s:.200}); "
            "mend it or download it again"
        ) from None
