# The part of _core that src/runtime/bindings.c defines.
