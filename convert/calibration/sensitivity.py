"""Each matrix's effect on the output, measured at a cost that is linear in the model's depth.

A probe is a matrix's rounding error. What it changes in its own layer's output is measured for
every matrix. How much such a change matters further on is measured for a fixed number of sums of
them: all the probes of one role, and all those of one stretch of layers. Each matrix's local
change is then scaled so that both kinds of sum come out as measured.
"""

import re
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...format.dtypes import BF16, Q4_0, Array
from ..tensors import Tensor, as_floats, cast, quantize
from .hessians import find_sinks
from .layerwise import Layerwise, Windows
from .work import Work, digest_of

Group = tuple[str, ...]  # tensors that get one type: tied names, or a layer's experts in one role

PROBE = Q4_0  # rounded plainly: it is quick, and its errors are of the size that matters
# A bit divides a loss by four, so an estimate that is off by a quarter seldom changes a choice.
_WINDOWS, _WINDOW_TOKENS = 6, 64
_STRETCHES = 8
_FITTING_ROUNDS = 50
_NUMBER = re.compile(r"(?<![^.])[0-9]+\.")  # of a layer or an expert, in a name


class Sensitivity(NamedTuple):
    """The KL divergence that PROBE's errors cause. A tied head has both kinds."""

    multiplied: float = 0.0
    looked_up: float = 0.0


def measure_sensitivities(
    model: Layerwise, windows: Windows, groups: Sequence[Group], work: Work
) -> dict[Group, Sensitivity]:
    name = f"sensitivities-{digest_of(groups)}"
    if (found := next(iter(list(work.load(name))), None)) is None:
        picks = np.linspace(0, len(windows) - 1, min(len(windows), _WINDOWS), dtype=int)
        found = _measure(model, [windows[n][:_WINDOW_TOKENS] for n in picks], groups, work)
        work.save(name, [found])
    return {group: Sensitivity(*row) for group, row in zip(groups, found.tolist(), strict=True)}


def _measure(model: Layerwise, windows: Windows, groups: Sequence[Group], work: Work) -> Array:
    """Return (groups, 2), as in a Sensitivity."""
    source, layers = model.source, model.layers
    # As floats, since rounding the activations would add more noise than a probe does.
    exact = {name: as_floats(tensor) for name, tensor in source.tensors.items()}

    def probed(number: int) -> ChainMap[str, Tensor]:
        changed = {}
        for name in groups[number]:
            blocks = quantize(exact[name], PROBE, transpose=source.roles.is_transposed(name))
            changed[name] = cast(blocks, BF16)
        return ChainMap(changed, exact)

    stage_of = {name: stage for stage, names in enumerate(model.matrices) for name in names}
    stages = [max(stage_of.get(name, -1) for name in group) for group in groups]
    inside = [number for number, stage in enumerate(stages) if 0 <= stage < layers]
    role_names = [_NUMBER.sub("", groups[number][0]) for number in inside]
    # Layers are least alike near the ends, so the stretches are shortest there.
    edges = np.unique(np.round(layers * np.sin(np.linspace(0, np.pi / 2, _STRETCHES + 1)) ** 2))
    roles = np.unique(role_names, return_inverse=True)[1]
    stretches = np.searchsorted(edges, [stages[number] for number in inside], "right") - 1
    stretches += roles.max(initial=-1) + 1  # both kinds index the sums

    stream = model.embed(exact, windows)
    tables = [number for number, group in enumerate(groups) if set(group) & set(model.tables)]
    lookups = [model.embed(probed(number), windows) for number in tables]
    sums = np.repeat(stream.rows[np.newaxis], stretches.max(initial=-1) + 1, 0)
    is_changed, local = np.zeros(len(sums), bool), np.zeros(len(inside))
    state = [stream.rows, sums, is_changed, local, *(lookup.rows for lookup in lookups)]
    name, latest = f"measuring-{digest_of(groups)}", layers * model.can_resume(stream)
    for layer in work.stages(name, layers, state, model.pipeline, latest=latest):
        own = [place for place, number in enumerate(inside) if stages[number] == layer]
        outputs = [stream.with_rows(stream.rows.copy()) for _ in own]
        for place, output in zip(own, outputs, strict=True):
            model.run_stage(layer, probed(inside[place]), output)
        # The exact stream goes last, in case the layer leaves something in the shared context.
        for other in (*lookups, *(stream.with_rows(sums[n]) for n in np.flatnonzero(is_changed))):
            model.run_stage(layer, exact, other)
        model.run_stage(layer, exact, stream)
        sums[~is_changed] = stream.rows
        residual = stream.rows[:, : model.width]
        # Calibrated rounding leaves the attention sinks all but exact, unlike a probe.
        sinks, squares = find_sinks(residual), np.square(residual, dtype=np.float64).sum(1)
        for place, output in zip(own, outputs, strict=True):
            change = np.where(sinks[:, np.newaxis], 0, output.rows - stream.rows)
            local[place] = np.sum(np.square(change).sum(1) / np.where(squares, squares, np.inf))
            for total in (roles[place], stretches[place]):
                sums[total] += change
                is_changed[total] = True

    head, heads = model.head(exact), [n for n, stage in enumerate(stages) if stage == layers]
    others = [(head, rows) for rows in (*sums, *(lookup.rows for lookup in lookups))]
    others += [(model.head(probed(number)), stream.rows) for number in heads]
    with model.pipeline.progress("measuring", 1) as advance:
        compared = model.compare(windows, head, stream.rows, others, advance)
    kl = np.array([each.loss for each in compared])
    work.remove(name)
    found = np.zeros((len(groups), 2))
    found[inside, 0] = scale_to_sums(local, (stretches, roles), kl[: len(sums)])
    found[tables, 1], found[heads, 0] = np.split(kl[len(sums) :], [len(tables)])
    # A matrix that never runs, such as one that guesses further tokens, counts as a usual one.
    idle = [number for number, stage in enumerate(stages) if stage < 0 and number not in tables]
    found[idle, 0] = np.median(found[inside, 0]) if inside else 1
    return found


def scale_to_sums(values: Array, partitions: tuple[Array, ...], sums: Array) -> Array:
    """Iterative proportional fitting. A partition has, for each value, the number of its sum."""
    for members in partitions * _FITTING_ROUNDS if len(values) else ():
        totals = np.bincount(members, values, len(sums))
        values = values * (sums / np.where(totals > 0, totals, np.inf))[members]
    return values
