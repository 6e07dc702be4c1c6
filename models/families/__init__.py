"""The families of models, in a module for each maker.

Where several share a `model_type` or one of GGUF's architectures, the first that fits a config or
claims a file gets it.
"""

from ..family import Family
from . import (
    allenai,
    deepseek,
    encoders,
    google,
    huggingface,
    ibm,
    liquid,
    meta,
    microsoft,
    mistral,
    muse,
    nvidia,
    openai,
    others,
    qwen,
    qwen4,
)

_MAKERS = (
    meta,
    muse,
    mistral,
    qwen,
    qwen4,
    encoders,
    google,
    microsoft,
    allenai,
    huggingface,
    ibm,
    liquid,
    openai,
    deepseek,
    nvidia,
    others,
)
EVERY_FAMILY: list[Family] = [family for maker in _MAKERS for family in maker.FAMILIES]
FAMILIES = {family.model_type: family for family in EVERY_FAMILY}
