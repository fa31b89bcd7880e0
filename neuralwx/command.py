"""What every command does around its `main`: flags, logging and exit status."""

import ctypes
import logging
import platform
import sys
from collections.abc import Callable, Sequence

from absl import flags

from neuralwx.errors import UserError

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def run_command(
    main: Callable[..., None],
    values: flags.FlagValues,
    usage: str,
    *,
    required: Sequence[str] = (),
    open_ended: bool = False,
) -> None:
    """Parses the command line into `values` and calls `main`.

    An `open_ended` command's `main` is passed the arguments that are left over.
    A user's mistake ends in one message and exit status 2.
    """
    if {"-h", "-help", "--help", "--helpfull"} & set(sys.argv):
        print(usage, *(f"--{name}: {values[name].help}" for name in values), sep="\n")
        return
    keep_freed_memory()
    _log_to_stderr()
    try:
        _, *others = values(sys.argv, known_only=open_ended)
        if not open_ended:
            refuse_arguments(others)
        if missing := [name for name in required if not values[name].value]:
            raise UserError(f"--{missing[0]} is required. {values[missing[0]].help}")
        main(*others)
    except (UserError, flags.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def define_job_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "coordinator",
        None,
        "HOST:PORT of process 0. Slurm, Open MPI and TPU pods need none of these three.",
        values,
    )
    flags.DEFINE_integer("num_processes", None, "In the whole job.", flag_values=values)
    flags.DEFINE_integer("process_id", None, "This one's, from 0.", flag_values=values)
    flags.DEFINE_integer(
        "heartbeat_seconds",
        30,
        "A process that is silent for so long is taken to be dead.",
        lower_bound=1,
        flag_values=values,
    )


def refuse_arguments(unexpected: Sequence[str]) -> None:
    if unexpected:
        raise UserError(
            f"Unexpected argument {unexpected[0]!r}. Flags look like --name=value; "
            "put globs in quotes and commas between paths."
        )


def keep_freed_memory() -> None:
    """Stops glibc from handing freed memory back to the system.

    XLA on CPU allocates its scratch buffer anew for each call, and would otherwise
    spend up to two thirds of a step on page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _log_to_stderr() -> None:
    logger = logging.getLogger("neuralwx")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
