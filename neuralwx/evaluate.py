"""Scores forecasts beside persistence and climatology.

    python -m neuralwx.evaluate --forecast=OUT.zarr --truth=PATHS --out=DIR

Writes DIR/scores.nc, DIR/scores.csv and DIR/report.html. Repeat --forecast to compare
the first with others, on the starts that they share.
"""

from pathlib import Path

from absl import flags

from neuralwx.command import run_command

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "forecast", None, "A forecast to score; repeat it for several.", flag_values=FLAGS
)
flags.DEFINE_list(
    "names", [], "For the forecasts; by default, their files'.", flag_values=FLAGS
)
flags.DEFINE_string(
    "truth", None, "Analyses: paths, globs or URLs, comma-separated.", flag_values=FLAGS
)
flags.DEFINE_string("out", None, "The folder to write in.", flag_values=FLAGS)
flags.DEFINE_string(
    "climatology",
    None,
    "One by hour and dayofyear; by default it is made from the truth's other dates.",
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "climatology_period", None, "The dates to make it from: 1990/2019.", FLAGS
)
flags.DEFINE_list("variables", [], "Score only these.", flag_values=FLAGS)
flags.DEFINE_list("levels", [], "Score only these, in hPa.", flag_values=FLAGS)
flags.DEFINE_list(
    "regions", [], "Besides the globe, only these: tropics,europe.", flag_values=FLAGS
)
flags.DEFINE_list(
    "thresholds",
    [],
    "For Brier scores, in SI units: 2m_temperature=273.15,2m_temperature=300.",
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "start", None, "The start of a forecast that has only valid times.", FLAGS
)
flags.DEFINE_string(
    "rename", "", "Variables or axes: old=new,old2=new2.", flag_values=FLAGS
)
flags.DEFINE_bool(
    "overwrite", False, "Replace earlier scores and report.", flag_values=FLAGS
)


def main() -> None:
    from neuralwx.data.names import parse_rename
    from neuralwx.verification.evaluation import evaluate, name_forecasts
    from neuralwx.verification.tables import summary
    from neuralwx.verification.thresholds import parse_thresholds

    scores = evaluate(
        name_forecasts(FLAGS.forecast, FLAGS.names),
        FLAGS.truth,
        FLAGS.out,
        overwrite=FLAGS.overwrite,
        climatology=FLAGS.climatology,
        climatology_period=FLAGS.climatology_period,
        regions=FLAGS.regions or None,
        thresholds=parse_thresholds(FLAGS.thresholds),
        variables=FLAGS.variables or None,
        levels=FLAGS.levels or None,
        rename=parse_rename(FLAGS.rename),
        start=FLAGS.start,
    )
    print(summary(scores))
    print(f"Wrote {Path(FLAGS.out, 'report.html')}, with scores.nc and scores.csv.")


def run() -> None:
    run_command(main, FLAGS, __doc__, required=("forecast", "truth", "out"))


if __name__ == "__main__":
    run()
