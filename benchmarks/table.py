"""The headline benchmarks, one after another, each beside its target."""

import json
import subprocess
import sys
from typing import Any

# By name: the figure to show, and what it should be.
_TARGETS = {
    "graphcast-train": ("ratio", "2"),
    "graphcast-forecast": ("ratio", "2"),
    "graphcast-train-bfloat16": ("ratio", "2"),
    "graphcast-forecast-bfloat16": ("ratio", "2"),
    "graphcast-rollout": ("memory_share", "0.25"),
    "graphcast-graphs": ("ratio", "10"),
    "fgn-train": ("ratio", "2"),
    "fgn-forecast": ("ratio", "2"),
    "neuralgcm-forecast": ("ratio", "2"),
    "neuralgcm-gradient": ("ratio", "2"),
    "run": ("overhead", "0.05"),
}


def run(rounds: int) -> dict[str, Any]:
    """Each has a process of its own. Its result goes to stderr as soon as it is known."""
    results, rows = {}, ["| Benchmark | Figure | Measured | Target |", "|---" * 4 + "|"]
    for name, (figure, target) in _TARGETS.items():
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            name,
            "--json",
            f"--rounds={rounds}",
        ]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, end="", file=sys.stderr, flush=True)
        if not done.returncode:
            results[name] = json.loads(done.stdout.splitlines()[-1])
        measured = results[name].get(figure) if name in results else "failed"
        rows.append(f"| {name} | {figure} | {measured} | {target} |")
    print(*rows, sep="\n", file=sys.stderr)
    return results | {"failed": [name for name in _TARGETS if name not in results]}
