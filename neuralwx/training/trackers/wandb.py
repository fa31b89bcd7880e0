"""A run on Weights & Biases, whose own settings say where: `WANDB_MODE`, `WANDB_ENTITY`."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuralwx.storage import address, write_atomically
from neuralwx.training.run_folder import WANDB_STATE, RunFolder
from neuralwx.training.trackers.tracking import BINS, Kind

_SECONDS_TO_FINISH = 120


class WeightsAndBiases:
    """W&B cannot take back a row, so a step that it has had is not sent again.

    The run's folder holds its id, the count of rows and the last step of each group.
    """

    def __init__(self, folder: RunFolder, project: str):
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._converters: dict[Kind, Any] = {
            "scalar": float,
            "image": wandb.Image,
            "histogram": lambda x: wandb.Histogram(
                np_histogram=np.histogram(np.asarray(x, float), BINS)
            ),
        }
        self._file = folder.path / WANDB_STATE
        state = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        if state.get("project") != project:
            state = {"project": project, "id": uuid.uuid4().hex, "rows": 0, "steps": {}}
        self._state = state
        self._store()
        self._run = wandb.init(
            project=project,
            id=state["id"],
            name=Path(address(folder.path)).name,
            dir=folder.path if isinstance(folder.path, Path) else None,
            config=folder.config,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", finish_timeout=_SECONDS_TO_FINISH),
        )
        self._run.define_metric("*", step_metric="step")

    def go_to(self, step: int) -> bool:
        return True

    def write(
        self, step: int, kind: Kind, group: str, values: Mapping[str, Any]
    ) -> None:
        if step <= self._state["steps"].get(group, 0):
            return
        row = {f"{group}/{k}": self._converters[kind](x) for k, x in values.items()}
        # W&B's own step counts rows. It would start from 0 in each offline session.
        self._run.log({"step": step, **row}, step=self._state["rows"], commit=True)
        self._state["rows"] += 1
        self._state["steps"][group] = step
        self._store()

    def close(self) -> None:
        self._run.finish()

    def _store(self) -> None:
        write_atomically(self._file, json.dumps(self._state).encode())
