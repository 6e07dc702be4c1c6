"""Weights that other tools quantised: expanding them, repacking them, or leaving them alone."""

from .expanding import expand_weights
from .guard import keep_packed_weights
from .repacking import repack_weights

__all__ = ["expand_weights", "keep_packed_weights", "repack_weights"]
