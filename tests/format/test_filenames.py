import sys

import pytest

from llama_convert.format.atomic import stays_inside

ESCAPING = [
    "",
    "..",
    "../a",
    "a/../../b",
    "/a",
    "a//b",
    "a/",
    "a\\b",
    "C:a",
    "a\0",
    "a\nb",
    "\udc80",
]
DEVICES = ["con", "AUX.json", "nul .tar.gz", "com1.txt", "LPT²", "conin$", "a/prn.a.b"]
NOT_PORTABLE = [*DEVICES, ".hidden", "./a", "ab:c", "a?", "a*", "a|b", "a.", "a "]


@pytest.mark.parametrize("name", ["config.json", "1_Pooling/config.json", "é 1.txt", "console.py"])
def test_ordinary_names(name):
    assert stays_inside(name) and stays_inside(name, to_read=True)


@pytest.mark.parametrize("name", [*ESCAPING, "a" * 5000])
def test_names_that_are_never_used(name):
    assert not stays_inside(name) and not stays_inside(name, to_read=True)


@pytest.mark.parametrize("name", [*NOT_PORTABLE, "é" * 128])
def test_names_that_only_some_systems_allow_are_read_but_not_written(name):
    assert not stays_inside(name)
    assert stays_inside(name, to_read=True) or sys.platform != "linux"
