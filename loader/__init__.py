"""Loading converted models, and multiplying with their weights."""

from .experts.cache import ExpertCache
from .model import Model
from .opening import load
from .packed import PackedTensor, matmul
from .state import State, load_state, save_state, state_size

__all__ = [
    "ExpertCache",
    "Model",
    "PackedTensor",
    "State",
    "load",
    "load_state",
    "matmul",
    "save_state",
    "state_size",
]
