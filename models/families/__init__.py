"""The families of models, in a module for each maker.

Where several share one of GGUF's architectures, the first that claims a file gets it.
"""

from ..family import Family
from . import allenai, google, huggingface, ibm, liquid, meta, microsoft, mistral, openai, qwen

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for maker in (meta, mistral, qwen, google, microsoft, allenai, huggingface, ibm, liquid, openai)
    for family in maker.FAMILIES
}
