import pytest
from synthetic import random_weights

from neuralwx.training.checkpoints import Checkpoints
from neuralwx.training.state import TrainState


@pytest.fixture(scope="session")
def ensemble_run(planned, waves_path, tmp_path_factory):
    """An FGN run on the waves, with random weights in place of trained ones."""
    run = tmp_path_factory.mktemp("runs") / "ensemble"
    model, *_ = planned("fgn:tiny", f"data.path={waves_path}", workdir=run)
    weights = random_weights(model, 0.01)
    checkpoints = Checkpoints(run)
    checkpoints.save(1, TrainState({}, weights, {}), {}, lookback=False)
    checkpoints.wait()
    checkpoints.close()
    return run
