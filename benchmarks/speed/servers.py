"""Starting a server on loopback, and ending it."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

from benchmarks.speed.load import drive

DEMUR = [".venv/bin/demur", "serve", "--port", "{port}"]


@contextmanager
def running(command, first_request, core=None, **variables):
    """Yield (port, process) once `first_request` has been answered."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            ([] if core is None else ["taskset", "-c", str(core)])
            + [word.format(port=port) for word in command],
            env=os.environ | {"DEMUR_DATA_DIR": folder, "BENTOML_HOME": folder} | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(port, first_request):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield port, process
        finally:
            # Gently first: BentoML's workers are outside its process group.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(port, message):
    try:
        drive(port, [message], 1, 0)
    except (OSError, AssertionError, EOFError):
        return False
    return True
