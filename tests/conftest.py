import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jaxtyping
import pytest

ROOT = Path(__file__).parent.parent

if not os.environ.get("NEURALWX_TEST_ACCELERATOR"):
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    # The tests mostly compile, and this level does so in two thirds of the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
jax.config.update("jax_num_cpu_devices", 8)

jaxtyping.install_import_hook(
    ["neuralwx.geometry", "neuralwx.layers", "neuralwx.losses", "neuralwx.models"],
    "typechecks.check",
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps simulations and compiled programs out of the user's own cache."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share one.
        folder = folder.parent
    folder /= "cache"
    os.environ["NEURALWX_CACHE"] = str(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def shared():
    """Finds a path among the real data and reference cases, or skips the test."""
    folder = Path(os.environ.get("NEURALWX_TEST_DATA", ROOT.parent / "shared"))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is not under NEURALWX_TEST_DATA ({folder})")
        return (folder / name).resolve()

    return find


@pytest.fixture(scope="session")
def command():
    """Runs `python -m neuralwx.NAME ARGUMENTS` and returns the finished process."""

    def run(name, *arguments, cwd=None, timeout=None, **environment):
        return subprocess.run(
            [sys.executable, "-m", f"neuralwx.{name}", *map(str, arguments)],
            check=False,
            capture_output=True,
            text=True,
            cwd=cwd,
            timeout=timeout,
            env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        )

    return run


@pytest.fixture(scope="session")
def train():
    """Trains in this process, as the command would, on the first `devices` devices."""
    from neuralwx.configuration import load_config
    from neuralwx.parallel.mesh import create_mesh
    from neuralwx.training.run_folder import RunFolder

    def run(name, workdir, *overrides, devices=1, overwrite=False):
        config = load_config(str(name), [f"--config.{x}" for x in overrides])
        mesh = functools.partial(create_mesh, devices=jax.devices()[:devices])
        with mock.patch("neuralwx.weather.experiment.create_mesh", mesh):
            config.experiment(config, RunFolder(workdir, config, overwrite))
        return Path(workdir)

    return run


@pytest.fixture(scope="session")
def planned(train, tmp_path_factory):
    """The model, stages and options that a config would be trained with."""

    class Stopped(Exception):
        pass

    def stop(model, stages, evaluation, *, options, **rest):
        raise Stopped(model, stages, options)

    def plan(name, *overrides, workdir=None):
        with (
            mock.patch("neuralwx.weather.experiment.fit", stop),
            pytest.raises(Stopped) as stopped,
        ):
            train(name, workdir or tmp_path_factory.mktemp("plan"), *overrides)
        return stopped.value.args

    return plan


@pytest.fixture(scope="session")
def waves_path(tmp_path_factory):
    from synthetic import waves

    path = tmp_path_factory.mktemp("data") / "waves.nc"
    waves().to_netcdf(path)
    return path


@pytest.fixture(scope="session")
def tiny_run(train, waves_path, tmp_path_factory):
    """A finished GraphCast run on the waves. Tests copy it before they change it."""
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    return train("graphcast:tiny", workdir, f"data.path={waves_path}")
