"""The file format: writing arrays and checking files."""

from .errors import FormatError
from .validation import validate
from .writer import save

__all__ = ["FormatError", "save", "validate"]
