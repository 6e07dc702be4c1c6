"""Running converted models in torch and transformers, straight off the mapping."""

from ...format.lazy import needs_extra

with needs_extra("torch"):
    from .generation import Generation, load_generation, save_generation
    from .models import load_model
    from .tensors import Linear, load_state_dict
    from .tokenizers import load_tokenizer

__all__ = [
    "Generation",
    "Linear",
    "load_generation",
    "load_model",
    "load_state_dict",
    "load_tokenizer",
    "save_generation",
]
