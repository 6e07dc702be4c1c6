"""Have torch and DeepSpeed save real checkpoints from several ranks, which talk over loopback.

    python training_runs.py torch|deepspeed FOLDER RANKS

Beside each checkpoint NAME lies NAME.pt, the whole model as that library gives it.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def network():
    """Sizes that no number of ranks divides, a tie, a frozen layer and buffers."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(7, 11),
        torch.nn.LayerNorm(11),
        torch.nn.Linear(11, 11),
        torch.nn.Linear(11, 11, bias=False),
        torch.nn.Linear(11, 5),
        torch.nn.Linear(5, 1),
    )
    model[3].weight = model[2].weight
    model.register_buffer("counts", torch.arange(3))
    model.register_buffer("table", torch.randn(2, 3))
    model[4].requires_grad_(False)
    return model


def save_with_torch(folder, rank, ranks):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    line, grid = init_device_mesh("cpu", (ranks,)), init_device_mesh("cpu", (2, ranks // 2))
    torch.manual_seed(0)
    placed = {
        "rows.weight": (torch.randn(11, 6), line, [Shard(0)]),
        "columns.weight": (torch.randn(5, 9).bfloat16(), line, [Shard(1)]),
        "grid.weight": (torch.randn(3, 7, 5), grid, [Shard(2), Shard(1)]),
        "fewer_rows_than_ranks": (torch.arange(2), line, [Shard(0)]),
        "norm.weight": (torch.randn(6), line, [Replicate()]),
        "scalar": (torch.tensor(1.5), line, [Replicate()]),
    }
    model = {name: distribute_tensor(*placing) for name, placing in placed.items()}
    moments = {name: {"exp_avg": tensor * 2} for name, tensor in model.items()}
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1}]}
    state = {"model": model, "optimizer": optimizer, "step": 7}
    dcp.save(state, checkpoint_id=folder / "sharded")
    dcp.save({"app": state}, storage_writer=dcp.FileSystemWriter(folder / "files", False))
    dcp.save(state, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    slices = dcp.HuggingFaceStorageWriter(str(folder / "slices"), save_distributed=True)
    dcp.save({"rows.weight": model["rows.weight"]}, storage_writer=slices)
    if rank == 0:
        torch.save({name: placing[0] for name, placing in placed.items()}, folder / "sharded.pt")


def save_with_deepspeed(folder, rank, ranks):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    for stage, dtype in ((1, torch.float32), (2, torch.bfloat16), (3, torch.bfloat16)):
        model = network()
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim == axes]} for axes in (2, 1)]
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "bf16": {"enabled": dtype == torch.bfloat16},
            "zero_optimization": {
                "stage": stage,
                "sub_group_size": 20,
                "reduce_bucket_size": 1000,
                "allgather_bucket_size": 1000,
            },
        }
        optimizer = torch.optim.AdamW(groups, lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.randn(4, 7, dtype=dtype)).square().mean())
        engine.step()
        engine.save_checkpoint(folder / f"zero{stage}")
        if rank == 0:
            whole = get_fp32_state_dict_from_zero_checkpoint(folder / f"zero{stage}")
            if stage == 1:  # that function loses the frozen parameters of this stage
                whole |= model[4].state_dict(prefix="4.")
            torch.save(whole, folder / f"zero{stage}.pt")


def run_rank(library, folder, rank, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=ranks)
    globals()[f"save_with_{library}"](folder, rank, ranks)
    dist.barrier()


def main(library, folder, ranks):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    # Imported before the fork, so that the ranks share the cost.
    __import__("deepspeed" if library == "deepspeed" else "torch.distributed.checkpoint")
    __import__("torch._dynamo")
    fork = multiprocessing.get_context("fork")
    workers = [
        fork.Process(target=run_rank, args=(library, folder, n, ranks)) for n in range(ranks)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
        worker.kill()
    sys.exit(any(worker.exitcode != 0 for worker in workers))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute(), int(sys.argv[3]))
