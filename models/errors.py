"""The error for a model that is valid, but that no record describes."""

from ..format.errors import FormatError


class UnsupportedModelError(FormatError):
    """The model's family is unknown, or it has a setting that the records do not cover."""
