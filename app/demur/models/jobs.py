"""The one long job of a store: a retraining, in a process of its own.

All that is known of it is in files beside the versions, so any worker or replica can follow or stop
it. Its process holds a lock, which the system frees however that process ends.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import SecretStr

from demur.core.errors import ConflictError, DemurError, OptionError
from demur.core.settings import Settings
from demur.models.discovery import versions_folder
from demur.models.schemas import Job
from demur.models.versions import STARTED_BY, cannot_write, folder_of, writing_to

LOCK, STATE, LOG, STOP = "lock", "state.json", "log", "stop"
# The process answers with one of these lines, or else with the reason why it cannot write.
STARTED, BUSY = "started", "busy"
RUNNER = (sys.executable, "-P", "-u", "-m", "demur.cli.job")
# The service may have got these from flags, which its environment does not show.
PASSED_ON = ("model_store", "versions_dir", "data_dir", "database", "device")
LINES_SHOWN, BYTES_READ = 12, 8_192
MOST_MINUTES = 365 * 24 * 60


def job_folder(settings: Settings) -> Path:
    return versions_folder(settings) / ".job"


def start_retraining(name: str, settings: Settings, by: str, minutes: float | None) -> Job:
    if minutes and minutes > MOST_MINUTES:
        raise OptionError(f"minutes must be at most {MOST_MINUTES:,}, a year, not {minutes:g}.")
    folder_of(name, settings)
    job = Job(model=name, by=by, started_at=datetime.now(UTC))
    limit = [f"--minutes={minutes}"] if minutes else []
    start(job, ["retrain", *limit, "--", name], settings)
    return job


def start(job: Job, command: list[str], settings: Settings) -> None:
    """Run `demur COMMAND`, and return once it has begun."""
    folder = job_folder(settings)
    if _is_running(settings):
        raise _busy()
    with writing_to(folder, settings):
        (folder / LOG).touch()
    process = subprocess.Popen(
        [*RUNNER, str(folder), job.model_dump_json(), *command],
        env=_environment(settings) | {STARTED_BY: job.by},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="demur-job", daemon=True).start()
    assert process.stdout is not None
    with process.stdout:
        answer = process.stdout.readline().decode().strip()
    if answer == BUSY:  # Another was started at the same moment.
        raise _busy()
    if answer and answer != STARTED:
        raise cannot_write(answer, settings)
    if not answer:
        raise DemurError(
            "The retraining could not start; see the service's log.", code="job_failed"
        )


def latest_job(settings: Settings) -> Job | None:
    folder = job_folder(settings)
    if not (folder / STATE).exists():
        return None
    try:
        with FileLock(folder / LOCK, blocking=False):
            job = _read(folder)
    except (Timeout, OSError):
        return _read(folder)
    if job.state != "running":
        return job
    failure = "Its process was killed, perhaps for lack of memory or by a restart."
    return job.model_copy(update={"state": "failed", "failure": failure})


def stop_job(settings: Settings) -> None:
    if not _is_running(settings):
        raise ConflictError("No retraining is running.", code="no_job")
    with writing_to(job_folder(settings), settings):
        (job_folder(settings) / STOP).touch()


def wait_for_end(settings: Settings, seconds: float) -> bool:
    """Return whether the job's process has gone. It records its end a moment before that."""
    try:
        with FileLock(job_folder(settings) / LOCK, timeout=seconds):
            return True
    except Timeout:
        return False


def _is_running(settings: Settings) -> bool:
    job = latest_job(settings)
    return job is not None and job.state == "running"


def _busy() -> ConflictError:
    return ConflictError("A retraining is running already; one runs at a time.", code="job_running")


def _read(folder: Path) -> Job:
    job, lines = Job.model_validate_json((folder / STATE).read_bytes()), []
    with suppress(FileNotFoundError), (folder / LOG).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - BYTES_READ))
        lines = log.read(BYTES_READ).decode(errors="replace").splitlines()
    shown = [line for line in lines if line.strip()][-LINES_SHOWN:]
    return job.model_copy(update={"progress": shown})


def _environment(settings: Settings) -> dict[str, str]:
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    for name in PASSED_ON:
        value = getattr(settings, name)
        if value is not None:
            text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
            environment[f"DEMUR_{name.upper()}"] = text
    return environment
