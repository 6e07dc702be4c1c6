"""Fuzz one target: `python -m fuzz.worker TARGET FOLDER LIBFUZZER-ARGUMENTS...`.

An input may be refused with FormatError or must give a sound output. Anything else is a finding.
"""

import os
import random
import re
import shutil
import sys
import warnings
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llama_convert"]):
    import numpy as np

    from llama_convert.convert import convert
    from llama_convert.convert.reports.gguf_checks import check_gguf
    from llama_convert.convert.sources import open_source
    from llama_convert.format import FormatError, validate
    from llama_convert.format.dtypes import DTYPES
    from llama_convert.loader import ExpertCache, PackedTensor, load, load_state, matmul
    from llama_convert.loader.file_bytes import FileBytes
    from llama_convert.models.config import spec_from_config
    from llama_convert.models.differences import config_for_gguf
    from llama_convert.models.gguf_metadata import ARCHITECTURE_KEY, gguf_metadata, spec_from_gguf
    from llama_convert.models.values import parse_json_object

from .targets import NEXT_FILE, TARGETS

# Whoever crafts a file can give it right checksums, so the search must get past them.
FileBytes.plan_first_check = lambda self, wanted=None: None

MAX_BYTES = 1 << 20  # more is within the limits but would only slow the search
# A value without nested parts, after a key or in a list.
JSON_VALUE = re.compile(rb'(?<=[:,[] )("[^"]*"(?!:)|[-.\w]+|\[[^][]*\]|\{[^{}]*\})')
ODD_VALUES = (
    b'null true 0 -1 1 3 0.5 1e39 NaN 4294967296 "" "x" "../x" [] [0] [[]] {} {"a":1}'.split()
)


class Inline(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def use_model(path):
    with suppress(FormatError), load(path, reorder="memory", prefetch="none") as model:
        for tensor in model.values():
            if (
                isinstance(tensor, PackedTensor)
                and len(tensor.shape) == 2
                and DTYPES[tensor.dtype].multipliable
            ):
                matmul(np.ones(tensor.shape[1], np.float32), tensor)
                tensor.dequantize()
        assert isinstance(model.metadata, dict) and None not in model.assets.values()
    with suppress(FormatError):
        load_state(path)
    with suppress(FormatError), ExpertCache(path, slots=1) as cache:
        for layer in cache.layers:
            with cache.acquire(layer, [0]):
                pass


def read_settings(data):
    with suppress(FormatError):
        settings = parse_json_object(data, "input", "input")
        if ARCHITECTURE_KEY in settings:
            spec = spec_from_gguf(settings, {}, list)
        else:
            spec = spec_from_config(settings)
        list(spec.stages())
        config_for_gguf(spec, gguf_metadata(spec)[0], "input")


def convert_to(source, output, options):
    shutil.rmtree(output, ignore_errors=True)
    tower = output.with_name(f"mmproj-{output.name}")
    for path in output, tower:
        path.unlink(missing_ok=True)
    to = None if output.suffix else "hf"
    try:
        summary = convert(source, output, to=to, executor=Inline(), **options)
    except FormatError:
        assert not output.exists() and not tower.exists()
        return
    written = (output, *output.rglob("*"), tower)
    assert sum(path.stat().st_size for path in written if path.is_file()) == summary.size
    if output.suffix == ".bin":
        validate(output)
    count = sum(len(open_source(path).tensors) for path in (output, tower) if path.exists())
    assert count >= len(summary.tensors) - 1  # Marian's config is none


def mutate_json(data, max_size, seed):
    """Often swap a value for one of another kind, which changing bytes would seldom do."""
    choices = random.Random(seed)
    values = list(JSON_VALUE.finditer(data.partition(NEXT_FILE)[0]))
    if not values or choices.random() < 0.5:
        return atheris.Mutate(data, max_size)
    start, end = choices.choice(values).span()
    return (data[:start] + choices.choice(ODD_VALUES) + data[end:])[:max_size]


def main():
    name, folder, *arguments = sys.argv[1:]
    target = TARGETS[name]
    source = target.source or target.files[0]
    os.chdir(folder)
    warnings.simplefilter("ignore")

    def try_input(data):
        contents = iter(data.split(NEXT_FILE))
        for file in map(Path, target.files):
            file.unlink(missing_ok=True)  # it may still be mapped
            file.write_bytes(target.wrap(next(contents, b"")))
        if name == "families":
            read_settings(data)
            return
        if name == "container":
            use_model(source)
        if name.startswith("gguf"):
            check_gguf(source)  # it reports every fault, and raises for none
        try:
            tensors = open_source(source).tensors.values()
        except FormatError:
            return
        if sum(tensor.nbytes for tensor in tensors) <= MAX_BYTES:
            output = Path(target.outputs[sum(data) % len(target.outputs)])
            convert_to(source, output, target.options[sum(data) % len(target.options)])
            if target.multiplies and output.exists():
                use_model(output)

    mutator = {"custom_mutator": mutate_json} if target.files[0].endswith(".json") else {}
    atheris.Setup([sys.argv[0], *arguments], try_input, **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
