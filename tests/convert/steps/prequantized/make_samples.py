"""Have a library pack one matrix of our random Llama into samples/, and expand it again.

    PYTHONPATH=tests python tests/convert/steps/prequantized/make_samples.py LIBRARY

| LIBRARY   | Installed with                         |
| auto_gptq | pip install --no-deps auto-gptq==0.7.1 |
| awq       | pip install --no-deps autoawq==0.2.9   |
| gptqmodel | pip install gptqmodel==7.6.0           |

The first two are no longer maintained, and the third takes a minute to install and import. Use an
environment other than the tests' own. In each file, `expanded` is the library's reading of the
other tensors.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file

from support.prequantized import SAMPLED, WEIGHTS, rounded, stands_for
from support.tiny_models import tiny_llama

GROUP = 32


def import_alone(name):
    """Import a module without its packages' __init__, which need a transformers of 2024."""
    parts = name.split(".")
    spec = importlib.util.find_spec(parts[0])
    for depth in range(1, len(parts)):
        path = "/".join([spec.submodule_search_locations[0], *parts[1:depth]])
        sys.modules[".".join(parts[:depth])] = SimpleNamespace(__path__=[path], __spec__=spec)
    return importlib.import_module(name)


def linear_of(parts):
    weight = stands_for(*parts)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def auto_gptq(weight):
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for bits in (2, 3, 4, 8):
        parts = rounded(weight, bits, GROUP, symmetric=False, scattered=True)
        _, scales, zeros, groups = parts
        layer = module.QuantLinear(bits, GROUP, *weight.shape[::-1], False)
        layer.pack(linear_of(parts), scales.float(), zeros.float(), groups)
        yield bits, layer.state_dict() | {"expanded": layer(torch.eye(weight.shape[1])).T}


def awq(weight):
    module = import_alone("awq.modules.linear.gemm")
    _, scales, zeros, _ = parts = rounded(weight, 4, GROUP, symmetric=False)
    linear = linear_of(parts)
    layer = module.WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T.float(), zeros.T)
    expanded = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    yield 4, layer.state_dict() | {"expanded": expanded.T}


def gptqmodel(weight):
    """Its two formats differ only in the zeros: `qzeros` and `qzeros_v2`."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils import model as formats

    for bits in (2, 3, 4, 8):
        parts = rounded(weight, bits, GROUP, symmetric=False, scattered=True)
        _, scales, zeros, groups = parts
        zeros[::3] = 0  # the first format cannot store this plainly
        layer = TorchLinear(bits, GROUP, False, True, *weight.shape[::-1])
        layer.pack_original(linear_of(parts), scales.float(), zeros.float(), groups)
        second = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        formats.convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
        first = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        assert [name for name in first if not first[name].equal(second[name])] == ["qzeros"]
        formats.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.post_init()
        yield bits, first | {"qzeros_v2": second["qzeros"], "expanded": layer.dequantize_weight().T}


def main(library):
    with tempfile.TemporaryDirectory() as folder:
        base = tiny_llama(folder, num_hidden_layers=1, dtype=torch.bfloat16)
        weight = load_file(base / WEIGHTS)[f"{SAMPLED}.weight"].clone()
    write = {"auto_gptq": auto_gptq, "awq": awq, "gptqmodel": gptqmodel}[library]
    for bits, tensors in write(weight):
        arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
        np.savez_compressed(Path(__file__).parent / "samples" / f"{library}-{bits}.npz", **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
