import os
import signal
from datetime import UTC, datetime
from pathlib import Path

import pytest

from demur.bundles.versions import Record
from demur.errors import ConflictError
from demur.registry import jobs
from demur.schemas.versions import Job
from demur.settings import Settings
from tests.support.processes import children_of
from tests.support.review import eventually

JOB = Job(model="colours", by="maria", started_at=datetime.now(UTC))


def ended(settings):
    return eventually(lambda: (job := jobs.latest_job(settings)).state != "running" and job)


def test_one_job_runs_at_a_time_and_its_end_is_known(store):
    settings = Settings(model_store=store)
    endless = ["serve", "--port", "0"]
    assert jobs.latest_job(settings) is None
    jobs.start(JOB, endless, settings)
    try:
        with pytest.raises(ConflictError, match="one runs at a time"):
            jobs.start(JOB, ["--version"], settings)
        assert jobs.latest_job(settings).state == "running"
    finally:
        jobs.stop_job(settings)
    assert ended(settings).state == "stopped"

    earlier = set(children_of(os.getpid()))
    jobs.start(JOB, endless, settings)
    (process,) = set(children_of(os.getpid())) - earlier
    assert Path(f"/proc/{process}/cmdline").read_bytes().count(b"demur.cli.job") == 1
    os.kill(process, signal.SIGKILL)
    assert "was killed" in ended(settings).failure

    jobs.start(JOB, ["models", "add", "colours", str(store / "colours")], settings)
    job = ended(settings)
    assert (job.state, job.progress[-1][-18:]) == ("done", "is the challenger.")
    assert Record.read(store / ".versions/colours").history[-1].by == "maria"
