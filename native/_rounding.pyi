# The part of _core that src/rounding/bindings.c defines.

from typing import Any

def round_blocks(
    block_type: int, src_type: int, src: Any, importance: Any | None, blocks: Any, /
) -> int: ...
def round_with_feedback(block_type: int, columns: Any, plan: Any, blocks: Any, /) -> int: ...
