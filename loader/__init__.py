"""Loading converted models, and multiplying with their weights."""

from .model import Model
from .multiply import matmul
from .opening import load
from .packed import PackedTensor

__all__ = ["Model", "PackedTensor", "load", "matmul"]
