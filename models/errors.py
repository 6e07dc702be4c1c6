"""The errors for a model that no record describes, and for one that is not all there."""

from ..format.errors import FormatError


class UnsupportedModelError(FormatError):
    """The model's family is unknown, or it has a setting that the records do not cover."""


class IncompleteModelError(FormatError):
    """Tensors that the model's settings call for are missing, or have other shapes."""
