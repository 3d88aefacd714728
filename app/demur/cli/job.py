"""The process of a long job: `python -m demur.cli.job FOLDER JOB COMMAND...`.

`models/jobs.py` starts it, and reads what it writes.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from demur.cli import main
from demur.core.files import write_atomically
from demur.models.jobs import BUSY, LOCK, LOG, STARTED, STATE, STOP
from demur.models.schemas import Job

# Whoever asks whether a job is running holds the lock for a moment.
LOCK_SECONDS = 0.5
STOP_SECONDS = 0.2
# A file that keeps room for the record of the job's end, which may be that the disk is full.
SPARE, SPARE_BYTES = "spare", 2**16


def run(folder: Path, job: Job, command: list[str]) -> None:
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
        (folder / STOP).unlink(missing_ok=True)
        (folder / SPARE).write_bytes(os.urandom(SPARE_BYTES))
        log = (folder / LOG).open("wb")
        write_atomically(folder / STATE, job.model_dump_json())
    except OSError as error:
        print(BUSY if isinstance(error, Timeout) else error.strerror)
        return
    print(STARTED, flush=True)
    with log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    _give_way_to_the_service()
    threading.Thread(target=_stop_when_asked, args=(folder, job), daemon=True).start()
    failure = _failure_of(command)
    _record(folder, job, state="failed" if failure else "done", failure=failure)
    lock.release()


def _give_way_to_the_service() -> None:
    if hasattr(os, "nice"):
        os.nice(10)
    # When memory runs out, Linux then ends this process first.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _failure_of(command: list[str]) -> str | None:
    try:
        main(command)
    except SystemExit as ending:
        if isinstance(ending.code, str):
            return ending.code.removeprefix("Error: ")
        return f"It ended with status {ending.code}." if ending.code else None
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        return f"It failed unexpectedly, with {type(error).__name__}."
    return None


def _stop_when_asked(folder: Path, job: Job) -> None:
    while not (folder / STOP).exists():
        time.sleep(STOP_SECONDS)
    _record(folder, job, state="stopped")
    # Versions are written so that a kill at any moment is safe.
    os._exit(1)


def _record(folder: Path, job: Job, **changes: str | None) -> None:
    (folder / SPARE).unlink(missing_ok=True)
    write_atomically(folder / STATE, job.model_copy(update=changes).model_dump_json())


if __name__ == "__main__":
    run(Path(sys.argv[1]), Job.model_validate_json(sys.argv[2]), sys.argv[3:])
