# The part of _core that src/rounding/bindings.c defines.
