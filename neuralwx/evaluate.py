"""Scores a forecast beside persistence and climatology.

    python -m neuralwx.evaluate --forecast=OUT.zarr --truth=PATHS --out=DIR

Writes DIR/scores.nc, DIR/scores.csv and DIR/report.html.
"""

from pathlib import Path

from absl import flags

from neuralwx.command import run_command
from neuralwx.errors import UserError

FLAGS = flags.FlagValues()
flags.DEFINE_string("forecast", None, "The forecast to score.", flag_values=FLAGS)
flags.DEFINE_string(
    "truth",
    None,
    "Analyses: paths, globs or URLs, comma-separated. Dates besides those scored make "
    "the climatology.",
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "rename", "", "For the truth: old=new,old2=new2.", flag_values=FLAGS
)
flags.DEFINE_string("out", None, "The folder to write in.", flag_values=FLAGS)
flags.DEFINE_bool(
    "overwrite", False, "Replace earlier scores and report.", flag_values=FLAGS
)


def main() -> None:
    if missing := [n for n in ("forecast", "truth", "out") if not FLAGS[n].value]:
        raise UserError(
            f"--{missing[0]} is required: --forecast=OUT.zarr --truth=PATHS --out=DIR"
        )

    from neuralwx.data.names import parse_rename
    from neuralwx.verification.evaluation import evaluate
    from neuralwx.verification.tables import summary

    scores = evaluate(
        FLAGS.forecast,
        FLAGS.truth,
        FLAGS.out,
        overwrite=FLAGS.overwrite,
        rename=parse_rename(FLAGS.rename),
    )
    print(summary(scores))
    print(f"Wrote {Path(FLAGS.out, 'report.html')}, with scores.nc and scores.csv.")


def run() -> None:
    run_command(main, FLAGS, __doc__)


if __name__ == "__main__":
    run()
