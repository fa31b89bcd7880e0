"""Times neuralwx beside a peer, where the peer can be imported.

python -m benchmarks NAME [--json] [--rounds=15]
"""

import argparse
import json
import pkgutil

# Imported when chosen, since each has needs of its own.
BENCHMARKS = {
    "table": "table:run",
    "graphcast-train": "graphcast:train",
    "graphcast-forecast": "graphcast:forecast",
    "graphcast-train-bfloat16": "graphcast:train_bfloat16",
    "graphcast-forecast-bfloat16": "graphcast:forecast_bfloat16",
    "graphcast-rollout": "graphcast:rollout",
    "graphcast-graphs": "graphcast:graphs",
    "fgn-train": "fgn:train",
    "fgn-forecast": "fgn:forecast",
    "gencast-sample": "gencast:sample",
    "gencast-train": "gencast:train",
    "gencast-sample-wide": "gencast:wide_sample",
    "gencast-train-wide": "gencast:wide_train",
    "gencast-scaling": "gencast:scaling",
    "neuralgcm-forecast": "neuralgcm:forecast",
    "neuralgcm-gradient": "neuralgcm:gradient",
    "run": "training:overhead",
    "time-to-loss": "recipes:time_to_loss",
    "loader": "loader:run",
    "preparation": "preparation:scaling",
    "streaming": "streaming:run",
    "evaluate": "evaluate:run",
    "particles-train": "particles:train",
    "particles-rollout": "particles:scaling",
    "presets": "presets:run",
    "accelerator": "accelerator:run",
    "accelerator-graphcast-train": "accelerator_peers:graphcast_train",
    "accelerator-graphcast-step": "accelerator_peers:graphcast_step",
    "accelerator-gencast-train": "accelerator_peers:gencast_train",
    "accelerator-gencast-step": "accelerator_peers:gencast_step",
    "accelerator-small": "accelerator:run_small",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print one line")
    parser.add_argument(
        "--rounds", type=int, default=15, help="calls of each side, in a race"
    )
    parser.add_argument("--data", help="PATHS of real data, for time-to-loss")
    arguments = parser.parse_args()
    if arguments.data and arguments.name != "time-to-loss":
        parser.error("only time-to-loss takes --data")
    benchmark = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[arguments.name]}")
    data = {"data": arguments.data} if arguments.data else {}
    result = {"name": arguments.name, **benchmark(arguments.rounds, **data)}
    print(json.dumps(result, indent=None if arguments.json else 2))
    if result.get("failed"):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
