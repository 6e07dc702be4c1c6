"""Wrote the golden files of format version 1. The tests never run it.

    PYTHONPATH=tests python tests/compatibility/make_golden.py NEW_FOLDER

The committed files stand for those that users already have, so they are never written again. A
new feature or version gets new files beside them.
"""

import contextlib
import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path

import gguf

from llama_convert.convert import convert
from llama_convert.format import save
from llama_convert.loader import load, save_state
from support import golden


def write_packed(folder, scratch):
    tensors = golden.packed_tensors()
    tensors[golden.TRANSPOSED] = tensors[golden.TRANSPOSED].T
    save(tensors, scratch / "floats.bin", metadata=golden.METADATA, assets=golden.ASSETS)
    alphas = scratch / "alphas.json"
    alphas.write_text(json.dumps({"intgemm8shiftedAlpha": golden.ALPHA}))
    for layout in golden.LAYOUTS:
        convert(
            scratch / "floats.bin",
            folder / f"packed-{layout}.bin",
            layout=layout,
            tensor_types=golden.PACKED_TYPES,
            alphas=alphas,
        )


def write_experts(folder, scratch):
    save(golden.expert_tensors(), scratch / "floats.bin")
    convert(scratch / "floats.bin", folder / "experts.bin", dtype="q8_0", layout="avx2")


def write_opaque(folder, scratch):
    writer = gguf.GGUFWriter(scratch / "blocks.gguf", "golden")
    for name, blocks in golden.opaque_blocks().items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[name.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    convert(scratch / "blocks.gguf", folder / "opaque.bin")


def write_pieces(folder, scratch):
    save(golden.piece_tensors(), scratch / "floats.bin")
    types = {name: name for name in ("q4_0", "intgemm8shifted")}
    convert(scratch / "floats.bin", scratch / "pieces.bin", layout="avx512", tensor_types=types)
    (folder / "pieces.bin.xz").write_bytes(lzma.compress((scratch / "pieces.bin").read_bytes()))


def write_variant_and_state(folder, scratch):
    # A variant records its model's path, so that path must say nothing of this machine.
    with contextlib.chdir(folder), load("packed-portable.bin", "avx2", cache_dir=scratch) as model:
        save_state(golden.state_arrays(), "state.bin", model=model, metadata={"tokens": [5, 7]})
    (variant,) = scratch.glob("*.variant")
    shutil.copyfile(variant, folder / "variant.bin")


def main(folder):
    folder.mkdir()
    plain = golden.plain_tensors()
    save(plain, folder / "plain.bin", metadata=golden.METADATA, assets=golden.ASSETS)
    for write in (write_packed, write_experts, write_opaque, write_pieces, write_variant_and_state):
        with tempfile.TemporaryDirectory() as scratch:
            write(folder, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
