"""Times neuralwx beside a peer, where the peer can be imported.

python -m benchmarks NAME [--json] [--rounds=15]
"""

import argparse
import functools
import json

from benchmarks import (
    accelerator,
    gencast,
    graphcast,
    loader,
    neuralgcm,
    particles,
    preparation,
    presets,
)

BENCHMARKS = {
    "graphcast-train": graphcast.train,
    "graphcast-forecast": graphcast.forecast,
    "gencast-sample": gencast.sample,
    "gencast-train": gencast.train,
    "gencast-sample-wide": gencast.wide_sample,
    "gencast-train-wide": gencast.wide_train,
    "gencast-scaling": gencast.scaling,
    "neuralgcm-forecast": neuralgcm.forecast,
    "particles-train": particles.train,
    "particles-rollout": particles.scaling,
    "loader": loader.run,
    "preparation": preparation.scaling,
    "presets": presets.run,
    "accelerator": accelerator.run,
    "accelerator-small": functools.partial(accelerator.run, small=True),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print one line")
    parser.add_argument("--rounds", type=int, default=15, help="calls of each side")
    arguments = parser.parse_args()
    result = {"name": arguments.name, **BENCHMARKS[arguments.name](arguments.rounds)}
    print(json.dumps(result, indent=None if arguments.json else 2))
    if result.get("failed"):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
