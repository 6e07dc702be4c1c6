"""Starting the command quickly. For a small model, imports are most of the wait for its answer."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"  # read once, when numpy is imported


@contextmanager
def quick_imports(*, needs_blas: bool) -> Iterator[None]:
    """Surround a command's imports. A program that already uses numpy is left as it is."""
    with ExitStack() as afterwards:
        if "numpy" not in sys.modules:
            if gc.isenabled():  # modules last for ever, so searching them for garbage is in vain
                gc.disable()
                afterwards.callback(gc.enable)
                afterwards.callback(gc.freeze)
            # OpenBLAS's new threads spin for a while, on the cores that the prompt needs.
            if not needs_blas and _BLAS_THREADS not in os.environ:
                os.environ[_BLAS_THREADS] = "1"
                afterwards.callback(os.environ.pop, _BLAS_THREADS)
        yield
