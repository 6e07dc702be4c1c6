"""Converting checkpoints, without torch and in constant memory."""

from .conversion import Summary, convert

__all__ = ["Summary", "convert"]
