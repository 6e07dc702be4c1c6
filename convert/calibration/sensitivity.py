"""How far the output moves when one matrix is rounded and all the others are exact."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...format.dtypes import Q4_0
from ..quantizing.policy import Choice
from ..retyping import as_floats, quantize
from ..tensors import Tensor
from .layerwise import Layerwise, Windows
from .quality import closeness

Group = tuple[str, ...]  # tensors that get one type: tied names, or a layer's experts in one role

PROBE = Q4_0  # rounded plainly: it is quick, and its errors are of the size that matters
# The time goes with these, and with the square of the depth. A bit divides a loss by four, so an
# estimate that is off by a quarter seldom changes a choice.
_WINDOWS, _WINDOW_TOKENS = 4, 96
PROBE_TOKENS = 1024  # of calibration text that is enough to take them from


class Sensitivity(NamedTuple):
    """The KL divergence that PROBE's errors cause. A tied head has both kinds."""

    multiplied: float = 0.0
    looked_up: float = 0.0


def measure_sensitivities(
    model: Layerwise, windows: Windows, groups: Sequence[Group], choices: Mapping[str, Choice]
) -> dict[Group, Sensitivity]:
    """Each group's probe starts a copy of the hidden rows, which then goes through the rest."""
    # An odd spacing mixes the chats among the model's own text with the other rows.
    windows = [w[:_WINDOW_TOKENS] for w in windows[:: (len(windows) // _WINDOWS - 1) | 1]][
        :_WINDOWS
    ]
    tensors, layers = model.source.tensors, len(model.spec.layers)
    stage_of = {name: stage for stage, names in enumerate(model.matrices) for name in names}
    stages: list[list[Group]] = [[] for _ in model.matrices]
    for group in groups:
        for stage in {stage_of[name] for name in group if name in stage_of}:
            stages[stage].append(group)
    looked_up = [group for group in groups if model.embedding in group]

    def probed(group: Group) -> dict[str, Tensor]:
        # As floats, since rounding the activations would add more noise than the probe does.
        return {
            name: as_floats(quantize(tensors[name], PROBE, transpose=choices[name].transpose))
            for name in group
        }

    exact = {name: as_floats(tensor) for name, tensor in tensors.items()}
    hidden = model.embed(exact, windows)
    runs = sum(len(stage) * (layers + 1 - n) for n, stage in enumerate(stages))
    copies = model.scratch_array((len(groups) + 1, *hidden.shape), np.float32)
    with model.pipeline.progress("measuring", runs + len(looked_up) * (layers + 1)) as advance:
        for copy, group in zip(copies, looked_up, strict=False):
            copy[...] = model.embed(exact | probed(group), windows)
        count = len(looked_up)
        for layer in range(layers):
            loaded = model.load(exact)
            network = model.network(loaded)
            for copy in copies[:count]:
                model.run_layer(network, layer, copy, windows)
                advance(1)
            for group in stages[layer]:
                own = model.load(probed(group))
                varied = model.network(ChainMap({name: own[name] for name in group}, loaded))
                copies[count] = hidden
                model.run_layer(varied, layer, copies[count], windows)
                count += 1
                advance(1)
            model.run_layer(network, layer, hidden, windows)

        network = model.network(model.load(exact))
        outputs = [(network, copy) for copy in copies[:count]]
        outputs += [(model.network(model.load(exact | probed(g))), hidden) for g in stages[layers]]
        found = [result.kl_divergence for result in closeness(network, hidden, outputs, advance)]
    lookups = dict(zip(looked_up, found, strict=False))
    products = dict(zip(itertools.chain(*stages), found[len(looked_up) :], strict=True))
    return {group: Sensitivity(products.get(group, 0), lookups.get(group, 0)) for group in groups}
