"""Prints a prompt, and what a trained language model makes of it.

python -m neuralwx.experiments.text.sample --model=RUN [--prompt=TEXT] [--length=500]
"""

import re

from absl import flags

from neuralwx import UserError
from neuralwx.command import run_command

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, "A run's folder.", FLAGS)
flags.DEFINE_string("weights", "ema", "Which of the run's: ema, best or raw.", FLAGS)
flags.DEFINE_string("prompt", "", "Text, or token ids with commas between.", FLAGS)
flags.DEFINE_integer("length", 500, "Tokens to add.", flag_values=FLAGS)
flags.DEFINE_float("temperature", 1.0, "0 takes the likeliest.", flag_values=FLAGS)
flags.DEFINE_integer("top_k", 0, "Draw among so many; 0 is all.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "Seeds the draws.", 0, 2**32 - 1, FLAGS)


def main() -> None:
    from neuralwx.parallel.compilation import cache_compilations
    from neuralwx.training.runs import load_model

    from .generation import generate
    from .model import LanguageModel

    cache_compilations()
    model = load_model(FLAGS.model, LanguageModel, weights=FLAGS.weights)
    result = generate(
        model,
        FLAGS.prompt if model.is_text else _ids(FLAGS.prompt),
        FLAGS.length,
        temperature=FLAGS.temperature,
        top_k=FLAGS.top_k,
        seed=FLAGS.seed,
    )
    print(result if model.is_text else ",".join(map(str, result)))


def _ids(prompt: str) -> list[int]:
    try:
        return [int(word) for word in re.split(r"[\s,]+", prompt.strip("[], \n"))]
    except ValueError:
        raise UserError(
            "This model was trained on token ids. Give some, as in --prompt=5,17,2."
        ) from None


if __name__ == "__main__":
    run_command(main, FLAGS, __doc__, required=("model",))
