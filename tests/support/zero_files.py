"""An imitation of DeepSpeed's ZeRO checkpoints, for where it is not installed."""

import torch


def _cut(vector, ranks, multiple):
    return torch.cat([vector, vector.new_zeros(-len(vector) % multiple)]).view(ranks, -1).unbind()


def save_zero(folder, stage, ranks, rows=13):
    """Write a checkpoint of stage 2 or 3, and give the model that it holds."""
    torch.manual_seed(0)
    groups = [
        {"embedding.weight": torch.randn(rows, 7), "mix.weight": torch.randn(2, 3, 5)},
        {"mix.bias": torch.randn(2)},
    ]
    frozen, buffers = {"norm.weight": torch.randn(7)}, {"positions": torch.arange(4)}
    parameters = groups[0] | groups[1] | frozen | {"head.weight": groups[0]["embedding.weight"]}
    step = folder / "global_step1"
    step.mkdir(parents=True)
    (folder / "latest").write_text(step.name)

    def share(tensor, rank):
        return _cut(tensor.flatten(), ranks, ranks)[rank].clone()

    for rank in range(ranks):
        prefix = f"zero_pp_rank_{rank}_mp_rank_00"
        state = {"zero_stage": stage, "partition_count": ranks}
        model = {
            "buffer_names": list(buffers),
            "param_shapes": [{name: t.shape for name, t in group.items()} for group in groups],
            "frozen_param_shapes": {name: tensor.shape for name, tensor in frozen.items()},
            "shared_params": {"head.weight": "embedding.weight"},
        }
        if stage == 3:
            shares = [[share(tensor, rank) for tensor in group.values()] for group in groups]
            state["fp32_flat_groups"] = list(map(torch.cat, shares))
            model["module"] = buffers | dict.fromkeys(parameters, torch.empty(0))
            model["frozen_param_fragments"] = {name: share(t, rank) for name, t in frozen.items()}
            torch.save(model, step / f"{prefix}_model_states.pt")
        else:
            flats = [torch.cat([tensor.flatten() for tensor in g.values()]) for g in groups]
            partitions = [_cut(flat, ranks, 2 * ranks)[rank].clone() for flat in flats]
            state["single_partition_of_fp32_groups"] = partitions
            model["module"] = buffers | {name: t.bfloat16() for name, t in parameters.items()}
            model["frozen_param_fragments"] = frozen
            torch.save(model, step / "mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": state}, step / f"{prefix}_optim_states.pt")
    return buffers | parameters
