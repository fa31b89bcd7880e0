"""Trains a model, or resumes its run.

python -m neuralwx.train --config=graphcast:small [--workdir=RUN] [--config.a.b=value ...]
"""

import os
from collections.abc import Sequence

from absl import flags

from neuralwx.command import define_job_flags, run_command

FLAGS = flags.FlagValues()
_CONFIG = flags.DEFINE_string(
    "config",
    "",
    "A preset or a Python file, which is run; a size follows a colon.",
    flag_values=FLAGS,
)
_WORKDIR = flags.DEFINE_string(
    "workdir",
    None,
    "The run's folder or gs:// URL; runs/<config name> if unset.",
    flag_values=FLAGS,
)
_OVERWRITE = flags.DEFINE_bool(
    "overwrite",
    False,
    "Delete the run in the workdir and start afresh.",
    flag_values=FLAGS,
)
_DRY_RUN = flags.DEFINE_bool(
    "dry_run",
    False,
    "Check the config and data, compile each stage, print its costs, and write nothing.",
    flag_values=FLAGS,
)
define_job_flags(FLAGS)


def main(*overrides: str) -> None:
    from neuralwx.parallel.launch import joined

    with joined(
        FLAGS.coordinator,
        FLAGS.num_processes,
        FLAGS.process_id,
        FLAGS.heartbeat_seconds,
    ):
        _train(overrides)


def _train(overrides: Sequence[str]) -> None:
    from neuralwx.configuration import config_name, load_config
    from neuralwx.errors import UserError
    from neuralwx.parallel.compilation import cache_compilations
    from neuralwx.training.run_folder import RunFolder

    config = load_config(_CONFIG.value, overrides)
    if "experiment" not in config:
        raise UserError(
            f"{_CONFIG.value} has no field `experiment`. Start from neuralwx.weather.config.weather_config, "
            "or from neuralwx.training.runs.experiment_config."
        )
    workdir = _WORKDIR.value or f"runs/{config_name(_CONFIG.value)}"
    cache_compilations()
    # A job that Slurm has requeued must not delete what it has done.
    overwrite = _OVERWRITE.value and not int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    config.experiment(config, RunFolder(workdir, config, overwrite, _DRY_RUN.value))


def run() -> None:
    run_command(main, FLAGS, __doc__, required=("config",), open_ended=True)


if __name__ == "__main__":
    run()
