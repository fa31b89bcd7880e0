"""Forecasts from a run or from published weights.

python -m neuralwx.forecast --model=RUN --data=PATHS --lead=5d --out=OUT.zarr

The same command again resumes a forecast that was stopped.
"""

import gc
import logging

from absl import flags

from neuralwx.command import define_job_flags, run_command

FLAGS = flags.FlagValues()
_MODEL = flags.DEFINE_string(
    "model",
    "",
    "A run's folder, a published weight file, or a name such as gencast-mini.",
    flag_values=FLAGS,
)
_STATS = flags.DEFINE_string(
    "stats",
    None,
    "A published model's statistics: a folder, or FGN's JSON file.",
    flag_values=FLAGS,
)
_WEIGHTS = flags.DEFINE_enum(
    "weights",
    "ema",
    ["ema", "best", "raw"],
    "Which of a run's weights: ema, best or raw.",
    flag_values=FLAGS,
)
_PRECISION = flags.DEFINE_string(
    "precision", None, "float32 or bfloat16; as trained if unset.", flag_values=FLAGS
)
_DATA = flags.DEFINE_string(
    "data", "", "Paths, globs or URLs, with commas between.", flag_values=FLAGS
)
_RENAME = flags.DEFINE_string(
    "rename", "", "For the data: old=new,old2=new2.", flag_values=FLAGS
)
_START = flags.DEFINE_string(
    "start",
    None,
    "TIME or FIRST/LAST/EVERY; the data's last time if unset.",
    flag_values=FLAGS,
)
_LEAD = flags.DEFINE_string(
    "lead", "", "How far to forecast, such as 5d or 36h.", flag_values=FLAGS
)
_MEMBERS = flags.DEFINE_integer(
    "members", None, "The ensemble size, for a stochastic model.", flag_values=FLAGS
)
_SEED = flags.DEFINE_integer(
    "seed", 0, "Seeds a stochastic model's noise.", flag_values=FLAGS
)
flags.DEFINE_string(
    "variables", None, "Those to write, with commas between; all if unset.", FLAGS
)
flags.DEFINE_string(
    "levels", None, "Those to write, in hPa, such as 500,850; all if unset.", FLAGS
)
flags.DEFINE_bool(
    "follow_forcings", False, "Read sea temperature and ice at every step.", FLAGS
)
flags.DEFINE_bool("surface_pressure", False, "Add it to NeuralGCM's output.", FLAGS)
flags.DEFINE_bool(
    "fix_mean_pressure", False, "Hold NeuralGCM's global mean pressure fixed.", FLAGS
)
_OUT = flags.DEFINE_string(
    "out", "", "The .zarr store, .nc file or .grib2 file to write.", flag_values=FLAGS
)
_OVERWRITE = flags.DEFINE_bool(
    "overwrite",
    False,
    "Replace the output, or another forecast's unfinished one.",
    flag_values=FLAGS,
)
_X = flags.DEFINE_integer(
    "mesh.x", 1, "Split each member over longitude.", flag_values=FLAGS
)
_Y = flags.DEFINE_integer(
    "mesh.y", 1, "Split each member over latitude.", flag_values=FLAGS
)
define_job_flags(FLAGS)


def main() -> None:
    # Imports make many objects and little garbage. Searching them takes a second.
    gc.disable()
    from neuralwx.parallel.launch import joined

    with joined(
        FLAGS.coordinator,
        FLAGS.num_processes,
        FLAGS.process_id,
        FLAGS.heartbeat_seconds,
    ):
        _forecast()


def _forecast() -> None:
    import jax

    from neuralwx.data.names import parse_rename
    from neuralwx.data.opening import open_global
    from neuralwx.inference.drafts import check_forecast_output
    from neuralwx.inference.loading import load
    from neuralwx.parallel.compilation import cache_compilations
    from neuralwx.parallel.hosts import on_leader

    on_leader(lambda: check_forecast_output(_OUT.value, _OVERWRITE.value))
    cache_compilations()
    # Building a model runs dozens of small programs, which take seconds together.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model = load(
        _MODEL.value,
        stats=_STATS.value,
        weights=_WEIGHTS.value,
        precision=_PRECISION.value,
    )
    data = open_global(_DATA.value, parse_rename(_RENAME.value))
    gc.freeze()
    gc.enable()
    forecast = model.forecast(
        data,
        start=_START.value,
        lead=_LEAD.value,
        members=_MEMBERS.value,
        seed=_SEED.value,
        variables=FLAGS.variables,
        levels=FLAGS.levels,
        out=_OUT.value,
        overwrite=_OVERWRITE.value,
        follow_forcings=FLAGS.follow_forcings,
        surface_pressure=FLAGS.surface_pressure,
        fix_mean_pressure=FLAGS.fix_mean_pressure,
        x=_X.value,
        y=_Y.value,
    )
    but = ", with members that blew up" if "failures" in forecast.attrs else ""
    logging.getLogger("neuralwx").info(f"Wrote {_OUT.value}{but}")


def run() -> None:
    run_command(main, FLAGS, __doc__, required=("model", "data", "lead", "out"))


if __name__ == "__main__":
    run()
