"""The `neuralgcm` package, as an oracle and as the other side of a benchmark."""

import contextlib
import functools
import importlib.resources
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import neuralgcm
import numpy as np
import xarray as xr

from neuralwx.pretrained.pickles import read_pickle

FILES = Path(str(importlib.resources.files(neuralgcm))) / "data"
DEMO = FILES / "tl63_stochastic_mini.pkl"

Fields = dict[str, jax.Array]


def load(path: Path, rematerialize: bool = True) -> Any:
    # The package's own way, `pickle.load`, fails on recent versions of JAX.
    checkpoint = read_pickle(path)
    checkpoint["model_config_str"] += (
        f"\nDycoreWithPhysicsCorrector.checkpoint_explicit_terms = {rematerialize}"
    )
    return neuralgcm.PressureLevelModel.from_checkpoint(checkpoint)


def parameter_shapes(checkpoint: dict[str, Any], data: xr.Dataset) -> Any:
    """Those that the package makes for a checkpoint's configuration."""
    model = neuralgcm.PressureLevelModel.from_checkpoint(checkpoint)
    structure = model._structure
    with neuralgcm.legacy.gin_utils.specific_config(model.gin_config):
        data = model._dataset_with_sim_time(
            data.transpose("time", ..., "longitude", "latitude")
        )
        inputs, forcings = structure.from_xarray_fn(data)
        return jax.eval_shape(
            structure.init_params, jax.random.PRNGKey(0), inputs, forcings
        )


def same_noise() -> contextlib.AbstractContextManager[Any]:
    """Makes every draw of a random field's coefficients the same, on both sides."""
    draw = jax.random.truncated_normal

    def fixed(key: Any, lower: float, upper: float, shape: Any, *rest: Any) -> Any:
        if upper != 6:  # Weights are truncated at 2.
            return draw(key, lower, upper, shape, *rest)
        values = np.random.default_rng(0).normal(size=shape[-2:])
        return jnp.broadcast_to(values, shape)

    return mock.patch.object(jax.random, "truncated_normal", fixed)


def forecaster(
    model: Any, data: xr.Dataset, steps: int, hours: int, **options: Any
) -> Callable[[], Fields]:
    """Gives each variable on (lead, level, latitude, longitude)."""
    compiled = jax.jit(functools.partial(_rollout, steps, hours), **options)
    return functools.partial(compiled, model, *_start(model, data))


def differentiator(
    model: Any,
    data: xr.Dataset,
    hours: int,
    loss: Callable[[Fields], Any],
    **options: Any,
) -> Any:
    """The program and the arguments for the loss at one lead, and its gradient."""
    function = jax.value_and_grad(lambda *x: loss(_rollout(1, hours, *x)))
    arguments = jax.device_put((model, *_start(model, data)))
    return jax.jit(function, **options).lower(*arguments).compile(), arguments


def _start(model: Any, data: xr.Dataset) -> tuple[Any, Any, Any]:
    data = data.transpose("time", ..., "longitude", "latitude")
    inputs, now = model.data_from_xarray(data.isel(time=0))
    return inputs, now, model.forcings_from_xarray(data.head(time=1))


def _rollout(
    steps: int, hours: int, model: Any, inputs: Any, now: Any, forcings: Any
) -> Fields:
    state = model.encode(inputs, now, jax.random.PRNGKey(0))
    interval = np.timedelta64(hours, "h")
    _, fields = model.unroll(state, forcings, steps=steps, timedelta=interval)
    return {name: fields[name].swapaxes(-1, -2) for name in model.input_variables}
