"""SIGTERM, as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from neuralwx.parallel.hosts import exchange


class Terminated(SystemExit):
    """Training has saved and stopped. Its status tells a script that it is not finished."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def catching_sigterm() -> Iterator[Callable[[], bool]]:
    """Gives a function, which all processes call together: has any had the signal?"""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(
                signal.SIGTERM, lambda number, _: caught.append(number)
            )
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield lambda: any(exchange(bool(caught)))
