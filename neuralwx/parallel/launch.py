"""Joining the other processes of a job: by flags, or under Slurm, Open MPI or on a pod."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from neuralwx.errors import UserError
from neuralwx.parallel.hosts import SharedError, is_leader


class Job(NamedTuple):
    """Attributes:
    coordinator: HOST:PORT of process 0.
    gpus: those that this process uses, where several share a machine's.
    """

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    gpus: tuple[int, ...] | None = None


def find_job(given: Job, environment: Mapping[str, str]) -> Job | None:
    """What is `given`, completed from a launcher's variables. None for a lone process."""
    # Under Slurm, `mpirun` passes on the variables of the step that runs its daemons.
    found = _open_mpi(environment) or _slurm(environment) or Job()
    chosen: dict[str, Any] = {k: x for k, x in given._asdict().items() if x is not None}
    job = found._replace(**chosen)
    if job == Job() or (job.num_processes == 1 and not job.process_id):
        return None
    for name, value in job._asdict().items():
        if value is None and name != "gpus":
            raise UserError(
                f"--{name} is missing. A job needs --coordinator=HOST:PORT, which is "
                "process 0's address, --num_processes and --process_id."
            )
    assert job.coordinator is not None and job.num_processes is not None
    port = re.fullmatch(r"[^/]+:(\d+)", job.coordinator)
    if not (port and 0 < int(port[1]) < 2**16):
        raise UserError(f"--coordinator is {job.coordinator!r}. Give HOST:PORT.")
    if job.process_id not in range(job.num_processes):
        raise UserError(
            f"--process_id is {job.process_id}, but must be at least 0 and less than "
            f"--num_processes, {job.num_processes}."
        )
    return job


@contextlib.contextmanager
def joined(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    heartbeat_seconds: int = 30,
) -> Iterator[None]:
    """Enter it before JAX does any work. A lone process opens no port."""
    given = Job(coordinator, num_processes, process_id)
    job = find_job(given, os.environ)
    if job is None and (given.num_processes == 1 or not _is_on_pod()):
        yield
        return
    # Its handler would take SIGTERM from the trainer, and from everything else.
    jax.config.update("jax_enable_preemption_service", False)
    if job is None:
        jax.distributed.initialize(heartbeat_timeout_seconds=heartbeat_seconds)
    else:
        assert job.coordinator is not None
        logging.getLogger(__name__).info(
            f"Process {job.process_id} of {job.num_processes} is joining {job.coordinator}. "
            "It waits five minutes for the others, which each need their own --process_id."
        )
        jax.distributed.initialize(
            *job[:3],
            local_device_ids=job.gpus,
            cluster_detection_method="deactivate",
            coordinator_bind_address=_address_to_bind(job.coordinator),
            heartbeat_timeout_seconds=heartbeat_seconds,
        )
    if not is_leader():
        logging.getLogger("neuralwx").setLevel(logging.ERROR)
        os.environ["TQDM_DISABLE"] = "1"
    try:
        yield
    except SharedError:
        raise
    except (UserError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        _leave(2 if isinstance(error, UserError) else 1)
    except (Exception, KeyboardInterrupt):  # noqa: BLE001
        traceback.print_exc()
        _leave(1)


def _leave(status: int) -> None:
    """At once. A usual exit would wait for the others, which are waiting for this one."""
    sys.stderr.flush()
    os._exit(status)


def _slurm(environment: Mapping[str, str]) -> Job | None:
    """Under `srun` only: a batch script itself has the job's variables but not a step's."""
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1:
        return None
    # The first of a list such as gpu[07-09,12],other.
    nodes = re.sub(r"\[(\w+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"])
    on_node = -(-tasks // int(environment["SLURM_STEP_NUM_NODES"]))
    return Job(
        f"{nodes.split(',')[0]}:{_port(environment['SLURM_JOB_ID'])}",
        tasks,
        int(environment["SLURM_PROCID"]),
        _own_gpus(environment, int(environment["SLURM_LOCALID"]), on_node),
    )


def _open_mpi(environment: Mapping[str, str]) -> Job | None:
    """Open MPI 4 tells where `mpirun` runs, and so process 0. Version 5 does not."""
    size = int(environment.get("OMPI_COMM_WORLD_SIZE", 1))
    if size == 1:
        return None
    uri = environment.get("OMPI_MCA_orte_hnp_uri", "")
    launcher = re.match(r"(\d+).*?tcp://([^,:]+)", uri)
    rank, on_node = (
        int(environment[f"OMPI_COMM_WORLD_LOCAL_{x}"]) for x in ("RANK", "SIZE")
    )
    return Job(
        f"{launcher[2]}:{_port(launcher[1])}" if launcher else None,
        size,
        int(environment["OMPI_COMM_WORLD_RANK"]),
        _own_gpus(environment, rank, on_node),
    )


def _own_gpus(
    environment: Mapping[str, str], rank: int, on_node: int
) -> tuple[int, ...] | None:
    """An equal share of those that are listed, or else one. None is all that it sees."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    share = len(listed.split(",")) // on_node if listed else 1
    is_bound = (
        "SLURM_GPUS_PER_TASK" in environment
        and "OMPI_COMM_WORLD_SIZE" not in environment
    )
    if on_node == 1 or is_bound or not share:
        return None
    return tuple(range(rank * share, (rank + 1) * share))


def _port(job: str) -> int:
    """Above Linux's ephemeral ports, and another for each job."""
    return 61_000 + int(job) % 4001


def _address_to_bind(coordinator: str) -> str | None:
    """A job on one machine is not opened to the network. None leaves it to JAX."""
    host = coordinator.rpartition(":")[0]
    if host == "localhost":
        return coordinator
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host.strip("[]")).is_loopback:
            return coordinator
    return None


def _is_on_pod() -> bool:
    """Whether this is one of several TPU hosts. Only with libtpu is anything asked."""
    if importlib.util.find_spec("libtpu") is None:
        return False
    from jax._src.clusters import GceTpuCluster, GkeTpuCluster

    kinds = (kind for kind in (GkeTpuCluster, GceTpuCluster) if kind.is_env_present())
    return next((kind.get_process_count() for kind in kinds), 1) > 1
