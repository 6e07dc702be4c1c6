"""SmolLM2-1.7B in the IQ2 and IQ3 types, beside llama.cpp: quality, time to convert, and speed.

Smaller models have too few rows of whole blocks.
"""

import json

import numpy as np

from . import charts, decoding, llama_cpp
from .calibration_large import DENSE, JUDGED_WINDOWS
from .closeness import PEER, Model

MIXES = ("iq2_xs", "iq2_m", "iq3_xxs", "iq3_m")
TIMED_MIX = "iq2_m"
SIZED_AND_RUN = ("iq2_m", "iq3_xxs")
LADDER = (*MIXES, "q4_k_m", "q5_k_m", "q6_K", "q8_0")  # for the chart
SAME_TYPES_TARGET, SAME_SIZE_TARGET = 0.7, 0.55  # of the peer's KL
_PEERS_SERIES = "llama.cpp, imatrix"


def bits_saved(our_points, their_points):
    """Return how many fewer bits a weight each of our files has than the peer needs for its KL.

    The peer's curve is taken as straight in log KL between its files, and is not extended. A file
    that is further off than a smaller one is left out of it.
    """
    front = [p for p in their_points if not any(q[1] < p[1] and q[2] < p[2] for q in their_points)]
    _, bits, divergences = zip(*sorted(front, key=lambda point: point[2]), strict=True)
    return {
        label: round(float(np.interp(np.log(kl), np.log(divergences), bits)) - own, 2)
        for label, own, kl in our_points
        if divergences[0] <= kl <= divergences[-1]
    }


def quality(model):
    """Yield the rows of KL, and leave the chart's points."""
    typed = model.packaged_files(LADDER)
    sized = {mix: model.calibrated(mix, by_size=True, reusing=True).path for mix in SIZED_AND_RUN}
    theirs = {mix: model.theirs(mix).path for mix in LADDER}
    for mix in MIXES:
        work = f"calibrated {mix.upper()}"
        yield model.compare(work, typed[mix], PEER, theirs[mix], SAME_TYPES_TARGET)
    for mix, path in sized.items():
        yield model.compare(f"`--size` of {mix.upper()}", path, PEER, theirs[mix], SAME_SIZE_TARGET)

    weights = model.floats().path.stat().st_size / 2
    series = {"ours, calibrated": typed, "ours, --size": sized, _PEERS_SERIES: theirs}
    points = {
        name: [(mix, 8 * p.stat().st_size / weights, model.mean_score(p)) for mix, p in own.items()]
        for name, own in series.items()
    }
    charts.QUALITY_POINTS.write_text(json.dumps(points))
    reference = points.pop(_PEERS_SERIES)
    for name, own in points.items():
        print(f"bits a weight saved at equal KL, {name}: {bits_saved(own, reference)}")


def run():
    if not llama_cpp.is_available("the IQ2 and IQ3 types"):
        return
    model = Model(DENSE, JUDGED_WINDOWS)
    yield model.time_beside_peer(TIMED_MIX, 1)
    for mix in SIZED_AND_RUN:
        yield from decoding.speeds(f"{model.name} {mix.upper()}", model.theirs(mix).path, 1, 1)
    yield from quality(model)
