import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_accelerator_command_runs_every_part_at_small_sizes():
    command = [sys.executable, "-m", "benchmarks", "accelerator-small", "--json"]
    done = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, check=True
    )
    result = json.loads(done.stdout)
    assert result.pop("name") == "accelerator-small"
    assert result.pop("failed") == [] and result.pop("tests") == {"device": "cpu"}
    assert len(result) == 5 and all(part["seconds"] > 0 for part in result.values())
