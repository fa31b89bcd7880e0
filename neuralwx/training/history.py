"""`metrics.jsonl`: one object a line, and each step once for each split."""

import json
import math
from collections.abc import Mapping
from typing import Any

from neuralwx.storage import Location, append, write_atomically
from neuralwx.training.run_folder import METRICS


def read_history(run: Location) -> list[dict[str, Any]]:
    path = run / METRICS
    # What follows the last newline is a row that a killed process left unfinished.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def append_history(
    run: Location, step: int, split: str, numbers: Mapping[str, float]
) -> None:
    """JSON has no NaN or infinity, so those are written as null."""
    finite = {name: x if math.isfinite(x) else None for name, x in numbers.items()}
    row = json.dumps({"step": step, "split": split, **finite})
    append(run / METRICS, f"{row}\n".encode())


def truncate_history(run: Location, step: int, is_evaluated: bool) -> None:
    """Forgets what came after `step`, and an evaluation there that did not end."""
    rows = [
        json.dumps(row) + "\n"
        for row in read_history(run)
        if row["step"] < step + (is_evaluated or row["split"] == "train")
    ]
    write_atomically(run / METRICS, "".join(rows).encode())
