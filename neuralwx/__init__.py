"""Train, run and verify machine-learned weather models."""

import importlib
from typing import TYPE_CHECKING, Any

from neuralwx.errors import UserError

if TYPE_CHECKING:
    from neuralwx.data.opening import open_dataset
    from neuralwx.inference.loading import load
    from neuralwx.preparation.building import prepare_dataset
    from neuralwx.verification.scores import score

__all__ = ["UserError", "load", "open_dataset", "prepare_dataset", "score"]

# Imported on first use: JAX and xarray take seconds to load.
_HOMES = {
    "load": "neuralwx.inference.loading",
    "open_dataset": "neuralwx.data.opening",
    "prepare_dataset": "neuralwx.preparation.building",
    "score": "neuralwx.verification.scores",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'neuralwx' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
