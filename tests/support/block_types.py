"""The names of the block types that a conversion can produce."""

from llama_convert.format.dtypes import DTYPES

PRODUCED = [name for name, dtype in DTYPES.items() if dtype.producible and dtype.has_blocks]
