"""Have marian-conv, and so intgemm, write the files in this folder from random weights.

    pip install numpy pymarian==1.12.42
    python make.py

It needs AVX2. The AVX-512 types are absent: marian-conv writes those only on a CPU that has it.
Each matrix has a multiple of 16 columns, since marian-conv scrambles any other as it transposes.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
YAML = b"type: transformer\ndim-emb: 64\n\0"
PORTABLE = ["intgemm8", "intgemm16"]
TILED = ["intgemm8ssse3", "intgemm8avx2", "intgemm16sse2", "intgemm16avx2"]
TYPES = {"model": ["float32", *PORTABLE, *TILED], "edges": PORTABLE}


def weights():
    rng = np.random.default_rng(0)
    shapes = {
        "Wemb": (8, 64),
        "encoder_l1_ffn_W1": (64, 32),
        "encoder_l1_ffn_W2": (192, 32),
        "encoder_l1_ffn_b1": (1, 32),
        "encoder_l1_self_Wo_ln_scale": (1, 64),
    }
    yield "model", {name: rng.standard_normal(shape) for name, shape in shapes.items()}

    # Every quarter up to 127, which makes intgemm8's multiplier 1. intgemm16's is always 1024.
    ties = (np.arange(-512, 512) / 4).clip(-127, 127).reshape(64, 16)
    wide = ties.copy()
    wide[:2, :8] = np.outer([1, -1], [32766.5, 32767, 32767.5, 32768, 32768.5, 32769, 4e4, 1e6])
    yield "edges", {"encoder_l1_ffn_W1": ties, "encoder_l1_ffn_W2": wide / 1024}


def marian_conv(source, target, kind="float32"):
    subprocess.run(["pymarian", "convert", "-f", source, "-t", target, "-g", kind], check=True)


def main():
    for name, arrays in weights():
        items = {key: array.astype(np.float32) for key, array in arrays.items()}
        with tempfile.TemporaryDirectory() as folder:
            np.savez(
                f"{folder}/in.npz", **items, **{"special:model.yml": np.frombuffer(YAML, "i1")}
            )
            marian_conv(f"{folder}/in.npz", HERE / f"{name}.npz")
        for kind in TYPES[name]:
            marian_conv(HERE / f"{name}.npz", HERE / f"{name}-{kind}.bin", kind)


if __name__ == "__main__":
    main()
