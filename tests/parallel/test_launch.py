import sys
import types
from unittest import mock

import pytest

from neuralwx import UserError
from neuralwx.parallel import launch
from neuralwx.parallel.launch import Job, find_job, joined

SLURM = {
    "SLURM_JOB_ID": "4003", "SLURM_STEP_NODELIST": "gpu-a[07-09,12],other",
    "SLURM_STEP_NUM_TASKS": "20", "SLURM_STEP_NUM_NODES": "5",
    "SLURM_PROCID": "6", "SLURM_LOCALID": "2",
}  # fmt: skip
MPI_5 = {
    "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0",
}  # fmt: skip
MPI_4 = MPI_5 | {"OMPI_MCA_orte_hnp_uri": "7.0;tcp://127.0.0.1,127.0.0.2:5555"}


@pytest.mark.parametrize(
    "given, environment, expected",
    [
        (Job(), {}, None),
        (Job(), {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, None),
        (Job(), SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (Job("a:1", 1, 0), {}, None),
        (Job("a:1", 2, 0), {}, Job("a:1", 2, 0)),
        (Job(), SLURM, Job("gpu-a07:61002", 20, 6, (2,))),
        (
            Job(),
            SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"},
            Job("gpu-a07:61002", 20, 6, (4, 5)),
        ),
        (Job(), SLURM | {"SLURM_GPUS_PER_TASK": "4"}, Job("gpu-a07:61002", 20, 6)),
        (Job(), SLURM | MPI_4, Job("127.0.0.1:61007", 2, 1)),
        (Job(), SLURM | {"CUDA_VISIBLE_DEVICES": "0"}, Job("gpu-a07:61002", 20, 6)),
        (Job("a:1"), SLURM | {"SLURM_STEP_NUM_NODES": "20"}, Job("a:1", 20, 6)),
        (Job(), MPI_4, Job("127.0.0.1:61007", 2, 1)),
        (Job("a:1"), MPI_5, Job("a:1", 2, 1)),
    ],
)
def test_a_job_is_known_by_its_flags_and_its_launcher(given, environment, expected):
    assert find_job(given, environment) == expected


@pytest.mark.parametrize(
    "given, environment, message",
    [
        (Job(), MPI_5, "--coordinator is missing"),
        (Job("a:1", 2), {}, "--process_id is missing"),
        (Job("a", 2, 0), {}, "Give HOST:PORT"),
        (Job("a:1", 2, 2), {}, "less than --num_processes"),
    ],
)
def test_flags_that_make_no_job_are_named(given, environment, message):
    with pytest.raises(UserError, match=message):
        find_job(given, environment)


@pytest.fixture
def initialize():
    with (
        mock.patch("jax.distributed.initialize") as initialize,
        mock.patch("jax.config.update"),
    ):
        yield initialize


def test_a_lone_process_opens_no_port(initialize):
    with joined():
        initialize.assert_not_called()


def test_a_job_on_one_machine_listens_on_that_machine_alone(initialize):
    with joined("127.0.0.1:1234", 2, 0):
        options = initialize.call_args.kwargs
    assert options["coordinator_bind_address"] == "127.0.0.1:1234"
    assert options["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize("hosts", [1, 4])
def test_a_pod_is_left_to_jax_and_one_tpu_host_is_no_pod(initialize, hosts):
    def kind(is_present):
        return types.SimpleNamespace(
            is_env_present=lambda: is_present, get_process_count=lambda: hosts
        )

    clusters = types.SimpleNamespace(
        GkeTpuCluster=kind(False), GceTpuCluster=kind(True)
    )
    with (
        mock.patch.dict(sys.modules, {"jax._src.clusters": clusters}),
        mock.patch.object(launch.importlib.util, "find_spec"),
        joined(),
    ):
        assert initialize.called == (hosts > 1)
