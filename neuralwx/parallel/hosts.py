"""How the processes of a job come to agree. Process 0, the leader, owns the files.

Every process must make these calls in the same order, from its main thread. They go
through JAX's coordinator and not the devices, so they never wait for a computation.
"""

import base64
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

# JAX has no public name for the coordinator's store and barriers.
from jax._src.distributed import global_state

from neuralwx.errors import UserError

Result = TypeVar("Result")

# The leader may measure statistics for hours. A process that dies ends the wait.
_PATIENCE_MS = 7 * 86_400_000
_exchanges = itertools.count()


class SharedError(UserError):
    """One that every process raises at the same point."""


def is_leader() -> bool:
    return global_state.process_id == 0


def exchange(value: Any) -> list[Any]:
    """Every process's value, which must be JSON, in the order of their numbers."""
    client = global_state.client
    if client is None:
        return [value]
    number, own = next(_exchanges), f"{global_state.process_id:06}"
    try:
        client.key_value_set(f"neuralwx/{number}/{own}", json.dumps(value))
        client.wait_at_barrier("neuralwx", _PATIENCE_MS)
        values = client.key_value_dir_get(f"neuralwx/{number}")
        if is_leader():
            client.key_value_delete(f"neuralwx/{number - 1}")
    except jax.errors.JaxRuntimeError as error:
        raise ConnectionError("Another process of this job has stopped.") from error
    return [json.loads(text) for _, text in sorted(values)]


def together(function: Callable[[], Result]) -> list[Result]:
    """Each process's result. If any meets a `UserError`, they all raise it."""
    if global_state.client is None:
        return [function()]
    try:
        outcome = function(), None
    except UserError as error:
        outcome = None, str(error)  # type: ignore[assignment]
    results, errors = zip(*exchange(outcome), strict=True)
    for process, message in enumerate(errors):
        if message is not None:
            raise SharedError(f"Process {process}: {message}" if process else message)
    return list(results)


def on_leader(function: Callable[[], Result]) -> Result:
    """Calls `function` on the leader alone, and gives everyone its result or its error."""
    return together(lambda: function() if is_leader() else None)[0]  # type: ignore[return-value]


def files_from_leader(function: Callable[[], Mapping[str, bytes]]) -> dict[str, bytes]:
    """`on_leader`, for contents by name."""
    texts = on_leader(
        lambda: {name: base64.b64encode(x).decode() for name, x in function().items()}
    )
    return {name: base64.b64decode(text) for name, text in texts.items()}


def check_same(values: Mapping[str, Any]) -> None:
    first, *others = exchange(values)
    for process, other in enumerate(others, 1):
        for what in sorted(k for k in first | other if first.get(k) != other.get(k)):
            raise SharedError(
                f"Process {process} and process 0 differ in {what}. Every process must "
                "run the same command on the same data."
            )
