from datetime import UTC, datetime

import pytest

from demur.core.errors import ConflictError
from demur.core.settings import Settings
from demur.models import jobs
from demur.models.schemas import Job
from demur.models.version_record import Record, has_versions
from demur.models.versions import only_writer
from tests.support.outages import fill, small_disk
from tests.support.review import eventually

JOB = Job(model="colours", by="maria", started_at=datetime.now(UTC))


def ended(settings):
    return eventually(lambda: (job := jobs.latest_job(settings)).state != "running" and job)


def test_one_job_runs_at_a_time_and_its_end_is_known(store):
    settings, home = Settings(model_store=store), store / ".versions/colours"
    command = ["models", "add", "colours", str(store / "colours")]
    assert jobs.latest_job(settings) is None
    # The command waits for this lock.
    with only_writer(home, settings):
        jobs.start(JOB, command, settings)
        try:
            with pytest.raises(ConflictError, match="one runs at a time"):
                jobs.start(JOB, command, settings)
            assert jobs.latest_job(settings).state == "running"
        finally:
            jobs.stop_job(settings)
        assert ended(settings).state == "stopped"
    assert not has_versions(home)

    # This is what a killed process leaves: its state, and a lock that nobody holds.
    (jobs.job_folder(settings) / jobs.STATE).write_text(JOB.model_dump_json())
    assert "was killed" in ended(settings).failure

    jobs.start(JOB, command, settings)
    job = ended(settings)
    assert (job.state, job.progress[-1][-18:]) == ("done", "is the challenger.")
    assert Record.read(home).history[-1].by == "maria"


def test_too_many_minutes_are_refused_by_name(client, store):
    reply = client.post("/v1/models/colours/retrain", json={"minutes": 1e308})
    assert (reply.status_code, "minutes" in reply.json()["detail"]) == (422, True)
    assert jobs.latest_job(Settings(model_store=store)) is None


def test_a_full_disk_is_named_at_the_start_of_a_job_and_at_its_end(store, tmp_path):
    command = ["models", "add", "colours", str(store / "colours")]
    with small_disk(tmp_path / "disk") as disk:
        settings = Settings(model_store=store, versions_dir=disk)
        filler = fill(disk)
        with pytest.raises(ConflictError, match="No space left on device"):
            jobs.start(JOB, command, settings)
        filler.unlink()
        with only_writer(disk / "colours", settings):
            jobs.start(JOB, command, settings)
            # Once the command has made its copy, it waits for the lock.
            eventually(lambda: list(disk.glob("colours/.demur-*/colours/manifest.json")))
            fill(disk)
        assert "No space left on device" in ended(settings).failure
