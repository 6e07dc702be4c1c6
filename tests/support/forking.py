"""Where a forked child can start threads."""

import os
import sys
from pathlib import Path

import pytest


def skip_unless_children_can_thread():
    if not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    if sys.platform == "linux" and "Name:\tqemu" in Path("/proc/self/status").read_text():
        pytest.skip("qemu aborts when the forked child of a threaded process starts a thread")
