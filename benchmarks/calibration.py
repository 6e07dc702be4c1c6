"""The quality of SmolLM2-135M's files, plain and calibrated, beside llama-quantize's."""

import json
from collections import defaultdict

from . import charts, llama_cpp
from .closeness import TARGETS, Judge
from .harness import Result

PLAIN = ("iq4_nl", "q3_k_m", "q4_k_m", "q5_k_m")


def run():
    if not llama_cpp.is_available("the quality of quantised files"):
        return
    judge, points = Judge("135M"), defaultdict(list)
    for mix in PLAIN:
        ours = judge.ours("--dtype", mix)
        peer = judge.score(llama_cpp.peer_gguf("135M", mix.upper()))
        points["ours, plain"].append([mix, *ours])
        points["llama.cpp, plain"].append([mix, *peer])
        work, is_usual = f"SmolLM2-135M, plain {mix.upper()}: KL", mix in ("iq4_nl", "q4_k_m")
        yield Result(work, "llama-quantize", ours[1], peer[1], "nats", at_most=1, headline=is_usual)
    for case in TARGETS:
        row, ours = judge.compare(case)
        points["ours, calibrated"].append(["--size" if case == "size" else case, *ours])
        if case != "size":
            points["llama.cpp, imatrix"].append([case, *judge.peer(case)])
        yield row
    charts.QUALITY_POINTS.write_text(json.dumps(points))
