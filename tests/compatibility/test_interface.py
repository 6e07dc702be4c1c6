"""The public names and flags. interface.txt may gain lines, and a signature optional keywords."""

import importlib
import inspect
import re
from pathlib import Path

import click
import pytest

from llama_convert.convert.cli import main

PINNED = (Path(__file__).parent / "interface.txt").read_text().splitlines()
# The classes that users call.
CONSTRUCTED = ("Decoder", "Encoder", "Reranker", "ExpertCache", "Linear")


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    """What the class itself declares, and what its constructor sets without an underscore."""
    constructor = vars(cls).get("__init__")
    source = inspect.getsource(cls) if constructor else ""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    if constructor:
        assigned = re.findall(r"\bself\.(\w+)(?::| =)", source)
        names |= {*assigned} & {*constructor.__code__.co_names}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = vars(cls).get(name)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def python_interface(package):
    module = importlib.import_module(f"llama_convert.{package}")
    for name in module.__all__:
        value = getattr(module, name)
        is_called = not inspect.isclass(value) or name in CONSTRUCTED
        yield f"{package}: {name}{signature(value) if is_called else ''}"
        if inspect.isclass(value):
            shared = [base for base in value.__bases__ if base.__name__ == "_SentenceModel"]
            yield from (f"{package}: {name}.{m}" for cls in (value, *shared) for m in members(cls))


def command_interface(command=main, words="command:"):
    for parameter in command.params:
        name = parameter.opts if isinstance(parameter, click.Option) else ["ARGUMENT"]
        for flag in name:
            choices = getattr(parameter.type, "choices", [""])
            yield from (f"{words} {flag} {choice}".rstrip() for choice in choices)
    for name, child in getattr(command, "commands", {}).items():
        yield f"{words} {name}"
        yield from command_interface(child, f"{words} {name}")


@pytest.mark.parametrize(
    "part", ["command", "convert", "runtime", "format", "loader", "loader.torch"]
)
def test_the_interface_is_the_pinned_one(part):
    if part == "loader.torch":
        pytest.importorskip("torch")
    found = sorted(command_interface() if part == "command" else python_interface(part))
    pinned = [line for line in PINNED if line.startswith(f"{part}:")]
    assert found == sorted(pinned)
