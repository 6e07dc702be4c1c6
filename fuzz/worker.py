"""Fuzz one target: `python -m fuzz.worker TARGET FOLDER LIBFUZZER-ARGUMENTS...`.

An input may be refused with FormatError or must give a sound output. Anything else is a finding.
"""

import os
import sys
import warnings
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llama_convert"]):
    import numpy as np

    from llama_convert.convert import convert
    from llama_convert.convert.sources import open_source
    from llama_convert.format import FormatError, validate
    from llama_convert.loader import ExpertCache, PackedTensor, load, load_state, matmul

from .targets import TARGETS

MAX_BYTES = 1 << 20  # more is within the limits but would only slow the search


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
                and tensor.scales is not None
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


def convert_to(source, output):
    output.unlink(missing_ok=True)
    try:
        summary = convert(source, output, executor=Inline())
    except FormatError:
        assert not output.exists()
        return
    assert output.stat().st_size == summary.size
    if output.suffix == ".bin":
        validate(output)
    assert len(open_source(output).tensors) >= len(summary.tensors) - 1  # Marian's config is none


def main():
    name, folder, *arguments = sys.argv[1:]
    target = TARGETS[name]
    os.chdir(folder)
    warnings.simplefilter("ignore")

    def try_input(data):
        Path(target.file).unlink(missing_ok=True)  # it may still be mapped
        Path(target.file).write_bytes(target.wrap(data))
        if name == "container":
            use_model(target.file)
        source = target.source or target.file
        try:
            tensors = open_source(source).tensors.values()
        except FormatError:
            return
        if sum(tensor.nbytes for tensor in tensors) <= MAX_BYTES:
            convert_to(source, Path(target.outputs[sum(data) % len(target.outputs)]))

    atheris.Setup([sys.argv[0], *arguments], try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
