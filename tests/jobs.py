"""Jobs of real processes on 127.0.0.1."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parent


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def environment(devices):
    path = os.pathsep.join(map(str, (TESTS.parent, TESTS)))
    return os.environ | {"PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": str(devices)}


@contextlib.contextmanager
def started(command, *arguments, processes=2, devices=1):
    """The processes of `python -m neuralwx.COMMAND`. Each has a `text()` of its output."""
    line = [sys.executable, "-m", f"neuralwx.{command}", *map(str, arguments)]
    shared = [f"--coordinator={free_address()}", f"--num_processes={processes}"]
    with contextlib.ExitStack() as stack:
        job = []
        for index in range(processes):
            flags = [*shared, f"--process_id={index}"] if processes > 1 else []
            log = stack.enter_context(tempfile.NamedTemporaryFile())
            process = stack.enter_context(
                subprocess.Popen(
                    line + flags, env=environment(devices), stdout=log, stderr=log
                )
            )
            stack.callback(process.kill)
            process.text = Path(log.name).read_text
            job.append(process)
        yield job


def finished(*arguments, status=0, **layout):
    """What each process printed."""
    with started(*arguments, **layout) as job:
        statuses = [process.wait(1500) for process in job]
        texts = [process.text() for process in job]
    assert statuses == [status] * len(job), "\n".join(texts)
    return texts
