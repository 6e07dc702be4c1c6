"""Run the benchmarks: `python -m benchmarks [NAME]...`."""

import importlib
import sys

for name in sys.argv[1:]:
    for r in importlib.import_module(f"benchmarks.{name}").run():
        print(
            f"{r.work}: {r.ours:.4g} {r.unit}; {r.peer_name} {r.peer:.4g}; "
            f"ratio {r.ratio:.3g} {r.target} {'MISSED' if r.missed else ''}",
            flush=True,
        )
