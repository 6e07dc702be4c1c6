"""Folders as other quantisers write them.

A writer takes a matrix and gives its tensors, by what follows the module's name, and the f32
weights that they stand for. Those here follow the formats' descriptions; test_libraries.py has
the libraries' own.
"""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from llama_convert.convert import convert

from .adapters import edit_json

WEIGHTS = "model.safetensors"
SAMPLED = "model.layers.0.mlp.down_proj"  # the module that the committed samples stand for


def save_quantized(base, folder, write, settings, *, conv1d=False):
    """Quantise the layers' matrices, and give every tensor that the model stands for."""
    shutil.copytree(base, folder)
    wanted, stored = load_file(base / WEIGHTS), {}
    for name, tensor in wanted.items():
        if tensor.ndim == 2 and (".layers." in name or ".h." in name):
            parts, weight = write(tensor.T.contiguous() if conv1d else tensor)
            stored |= {name.removesuffix("weight") + suffix: parts[suffix] for suffix in parts}
            wanted[name] = weight.T if conv1d else weight
        else:
            stored[name] = tensor
    save_file({name: t.contiguous().clone() for name, t in stored.items()}, folder / WEIGHTS)
    if settings:
        edit_json(folder / "config.json", quantization_config=settings)
    return wanted


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


def assert_expands(folder, wanted, tolerance=0.0):
    """`tolerance` is relative, for libraries that expand into a narrower type than f32."""
    out = folder.with_name("expanded")
    summary = convert(folder, out, to="hf", dtype="f32", force=True)
    found = load_file(out / WEIGHTS)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(
            found[name], tensor.float(), rtol=tolerance, atol=tolerance / 1e4
        )
    assert "quantization" not in (out / "config.json").read_text()
    return summary


def rounded(weight, bits, size, *, symmetric=True, scattered=False):
    """Return codes (outputs, inputs), scales and zeros (outputs, groups), and columns' groups."""
    generator = torch.Generator().manual_seed(weight.numel())
    inputs = weight.shape[1]
    columns = torch.randperm(inputs, generator=generator) if scattered else torch.arange(inputs)
    groups = columns // size
    largest = [weight[:, groups == n].abs().amax(1) for n in range(int(groups.max()) + 1)]
    scales = (torch.stack(largest, 1).float() / 2 ** (bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-1, 2, scales.shape, generator=generator)
    codes = (weight / scales[:, groups].float() + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros, groups.int()


def stands_for(codes, scales, zeros, groups):
    return (codes - zeros[:, groups]) * scales[:, groups].float()


def packed(codes, bits):
    """Pack each row into int32 words, from the low bits up."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    words = np.packbits(stream.astype(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def gptq(weight, bits=4, size=32, version=1, **options):
    codes, scales, zeros, groups = parts = rounded(weight, bits, size, **options)
    tensors = {
        "qweight": packed(codes, bits).T,
        "qzeros": packed(zeros.T - int(version == 1), bits),
        "scales": scales.T,
        "g_idx": groups,
    }
    return tensors, stands_for(*parts)


def awq(weight, size=32, **options):
    def interleaved(rows):
        return packed(rows.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(rows.shape), 4)

    codes, scales, zeros, _ = parts = rounded(weight, 4, size, **options)
    tensors = {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}
    return tensors, stands_for(*parts)


def float8(weight, tile, name="weight_scale", shape=None):
    """`tile` is the rows and columns that share a scale, and `shape` how they are saved."""
    counts = [-(-length // side) for length, side in zip(weight.shape, tile, strict=True)]
    scales = 1e-3 * (2 + torch.rand(counts, generator=torch.Generator().manual_seed(0)))
    rows, columns = (torch.arange(n) // side for n, side in zip(weight.shape, tile, strict=True))
    spread = scales[rows][:, columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    scales = scales if shape is None else scales.reshape(shape)
    return {"weight": codes, name: scales}, codes.float() * spread
