"""Converting tensors that lie scattered in their input, beside the same ones stored in order."""

from .harness import WORK, Result, interleave
from .processes import COMMAND, MEGABYTE, writer

ROUNDS = 3
SHAPE, MATRICES, SHARDS = (8192, 22016), 2, 8  # LLaMA 65B's feed_forward.w2; 720 MB in bf16
FOLDER = WORK / "strided"
INPUTS = {
    "contiguous": FOLDER / "contiguous.pth",
    "column shards": FOLDER / "shards",
    "transposed": FOLDER / "transposed.pth",
}
DTYPES = {"lossless": [], "q8_0": ["--dtype", "q8_0"]}


def _write_inputs():
    import torch

    torch.manual_seed(0)
    names = [f"layers.{layer}.feed_forward.w2.weight" for layer in range(MATRICES)]
    weights = {name: torch.randn(SHAPE, dtype=torch.bfloat16) for name in names}
    INPUTS["column shards"].mkdir(parents=True, exist_ok=True)
    for number in range(SHARDS):
        shard = {name: whole.chunk(SHARDS, 1)[number].clone() for name, whole in weights.items()}
        torch.save(shard, INPUTS["column shards"] / f"consolidated.{number:02}.pth")
    torch.save({name: w.T.contiguous().T for name, w in weights.items()}, INPUTS["transposed"])
    torch.save(weights, FOLDER / "partial")
    (FOLDER / "partial").rename(INPUTS["contiguous"])


def run():
    if not INPUTS["contiguous"].exists():
        _write_inputs()
    output = FOLDER / "output.bin"
    for dtype, options in DTYPES.items():
        commands = {name: [*COMMAND, path, output, *options] for name, path in INPUTS.items()}
        costs = interleave({name: writer([c], output) for name, c in commands.items()}, ROUNDS)
        for name, at_most in (("column shards", 1.5), ("transposed", 3)):
            work, (seconds, peak) = f"Convert 720 MB, {name}: {dtype}", costs[name]
            in_order = costs["contiguous"].seconds
            yield Result(work, "contiguous", seconds, in_order, "s", at_most=at_most)
            yield Result(f"{work}: peak memory", "the limit", peak / MEGABYTE, 150, "MB", at_most=1)
    output.unlink()
