# The part of _core that src/rounding/bindings.c defines.

from typing import Any

def round_blocks(
    dtype_name: str, src_type: int, src: Any, importance: Any | None, blocks: Any, /
) -> int: ...
