"""Running models where they are mapped, without torch."""

from ..models.values import UnsupportedModelError
from .context import Context
from .decoder import Decoder
from .encoder import Encoder, Reranker

__all__ = ["Context", "Decoder", "Encoder", "Reranker", "UnsupportedModelError"]
