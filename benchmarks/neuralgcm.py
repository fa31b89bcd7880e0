"""NeuralGCM's demonstration checkpoint: a forecast, and the gradient of a rollout."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

import neuralwx
from benchmarks.race import Builder, Side, race
from neuralwx.data.channels import by_variable
from neuralwx.data.times import HOUR
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.inference.initial_states import InitialStates
from neuralwx.models.simulator import rollout
from neuralwx.parallel.compilation import compiler_options, jit
from neuralwx.pretrained.neuralgcm import read_neuralgcm
from neuralwx.pretrained.neuralgcm_weights import convert_weights
from neuralwx.training.state import Skeleton

_FORECAST_HOURS, _GRADIENT_HOURS = 6, 1


def forecast(rounds: int) -> dict[str, Any]:
    """Encoding, six simulated hours and decoding."""
    return _race(_our_forecast, _settings(_their_forecast), rounds)


def gradient(rounds: int) -> dict[str, Any]:
    """A loss after one simulated hour, and its gradient for every weight."""
    keeping = functools.partial(_their_gradient, compiler_options(), False)
    peers = _settings(_their_gradient) | {"neuralgcm_keeping_everything": keeping}
    return _race(_our_gradient, peers, rounds)


def _settings(theirs: Callable[[Any], Side]) -> dict[str, Builder]:
    return {
        "neuralgcm": functools.partial(theirs, {}),
        "neuralgcm_with_our_flags": functools.partial(theirs, compiler_options()),
    }


def _race(ours: Builder, peers: Mapping[str, Builder], rounds: int) -> dict[str, Any]:
    if not importlib.util.find_spec("neuralgcm"):
        raise SystemExit("The checkpoint comes with the peer: pip install neuralgcm")
    return race(ours, peers, rounds, 1e-2)


def _set_up() -> tuple[Any, xr.Dataset]:
    """The peer's module and the start. From here on, this process has fixed noise."""
    from benchmarks import neuralgcm_peer as peer

    peer.same_noise().__enter__()
    data = neuralwx.open_dataset(peer.FILES / "era5_tl31_19590102T00.nc")
    return peer, regrid(data.load(), Grid.named("TL63"))


def _changes(data: xr.Dataset, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x[-1] - data[name].values[0] for name, x in fields.items()}


def _loss(data: xr.Dataset, fields: Mapping[str, Any]) -> Any:
    """The mean square of each variable's change, in units of its spread."""
    changes = _changes(data, fields)
    return sum(
        ((x / data[name].values.std()) ** 2).mean() for name, x in changes.items()
    )


def _our_forecast() -> Side:
    """The whole Python call, from xarray to xarray."""
    peer, data = _set_up()
    call = functools.partial(
        neuralwx.load(peer.DEMO).forecast, data, lead=_FORECAST_HOURS * HOUR
    )
    return Side(
        lambda: {name: x.values[0] for name, x in call().items()},
        functools.partial(_changes, data),
    )


def _their_forecast(flags: dict[str, str]) -> Side:
    """One compiled call."""
    peer, data = _set_up()
    model = peer.load(peer.DEMO)
    return Side(
        peer.forecaster(model, data, 1, _FORECAST_HOURS, compiler_options=flags),
        functools.partial(_changes, data),
    )


def _our_gradient() -> Side:
    peer, data = _set_up()
    blueprint, weights = read_neuralgcm(peer.DEMO)
    task = dataclasses.replace(blueprint.task, step=_GRADIENT_HOURS * HOUR)
    options = dataclasses.replace(blueprint.options, rematerialize=False)
    model = dataclasses.replace(blueprint, task=task, options=options).build()
    initial = InitialStates(data, task, None)
    (start,) = initial.starts
    forcings = initial.forcings(start, np.array([task.step]))

    def loss(
        weights: Any, skeleton: Skeleton, frames: Any, now: Any, later: Any
    ) -> Any:
        model, key = skeleton.bind(weights), jax.random.key(0)
        _, fields = rollout(model, model.encode(frames, now, key), later, key)
        rows = by_variable(task.channels)
        return _loss(
            data, {name: fields[:, x[0] : x[-1] + 1] for name, x in rows.items()}
        )

    arguments = jax.device_put(
        (weights, Skeleton.of(model), initial.read(start), *forcings)
    )
    compiled = jit(jax.value_and_grad(loss)).lower(*arguments).compile()
    return Side(
        lambda: compiled(*arguments), lambda x: {"loss": x[0], **x[1]}, compiled
    )


def _their_gradient(flags: dict[str, str], rematerialize: bool = True) -> Side:
    peer, data = _set_up()
    compiled, arguments = peer.differentiator(
        peer.load(peer.DEMO, rematerialize),
        data,
        _GRADIENT_HOURS,
        functools.partial(_loss, data),
        compiler_options=flags,
    )
    blueprint, _ = read_neuralgcm(peer.DEMO)

    def outputs(result: Any) -> dict[str, Any]:
        # Correlation times act from the second hour on: their gradient is rounding alone.
        gradients = convert_weights(result[1].params, blueprint)
        kept = {k: x for k, x in gradients.items() if not k.endswith("noise/times")}
        return {"loss": result[0], **kept}

    return Side(lambda: compiled(*arguments), outputs, compiled)
