"""Writes users' files as one store that is fast to train on, with its statistics.

python -m neuralwx.prepare PATH... --out=STORE.zarr [--grid=64x32] [--step=6h] ...
python -m neuralwx.prepare PATH... --describe

The same command again resumes one that was interrupted.
"""

from absl import flags

from neuralwx.command import refuse_arguments, run_command
from neuralwx.errors import UserError

FLAGS = flags.FlagValues()
flags.DEFINE_string("out", None, "The .zarr store to write.", FLAGS)
flags.DEFINE_string("grid", None, "LONxLAT, or a Gaussian grid such as TL63.", FLAGS)
flags.DEFINE_list("variables", [], "Those to keep; all by default.", FLAGS)
flags.DEFINE_list("levels", [], "Those to keep, in hPa; all by default.", FLAGS)
flags.DEFINE_string("period", None, "FIRST/LAST, both included.", FLAGS)
flags.DEFINE_string("step", None, "Such as 6h. Precipitation is summed over it.", FLAGS)
flags.DEFINE_integer("member", None, "The one member to keep.", flag_values=FLAGS)
flags.DEFINE_string("static", None, "Files with static fields, on any grid.", FLAGS)
flags.DEFINE_string("rename", None, "stored=ours, for names that are unknown.", FLAGS)
flags.DEFINE_string("cluster", None, "A dask scheduler, as tcp://HOST:8786.", FLAGS)
flags.DEFINE_bool("describe", False, "Say what was understood; write nothing.", FLAGS)
flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.", FLAGS)


def main(*paths: str) -> None:
    refuse_arguments([path for path in paths if path.startswith("-")])
    if not paths:
        raise UserError(
            "Name the data, as in: prepare 'downloads/*.nc' --out=era5.zarr"
        )
    if not FLAGS.out and not FLAGS.describe:
        raise UserError(
            "Say where to write, as in --out=era5.zarr, or pass --describe."
        )

    from neuralwx.data.names import parse_rename
    from neuralwx.preparation.building import prepare_dataset, survey
    from neuralwx.preparation.census import describe_plan
    from neuralwx.preparation.plan import Choices, make_plan

    choices = {
        "grid": FLAGS.grid,
        "variables": FLAGS.variables,
        "levels": FLAGS.levels,
        "period": FLAGS.period,
        "step": FLAGS.step,
        "member": FLAGS.member,
        "static": FLAGS.static or None,
        "rename": parse_rename(FLAGS.rename),
    }
    if FLAGS.describe:
        plan = make_plan(paths, Choices(**choices))
        print(describe_plan(plan), flush=True)
        print(survey(plan, cluster=FLAGS.cluster))
        if FLAGS.out:
            print(f"Nothing was written. Leave out --describe to write {FLAGS.out}.")
        return
    census = prepare_dataset(
        paths, FLAGS.out, overwrite=FLAGS.overwrite, cluster=FLAGS.cluster, **choices
    )
    print(f"{census}\nWrote {census.times} times to {FLAGS.out}")


def run() -> None:
    run_command(main, FLAGS, __doc__, open_ended=True)


if __name__ == "__main__":
    run()
