"""Removing what retraining leaves of erased cases among the versions."""

from collections.abc import Collection
from contextlib import suppress

from demur.bundles.group_hashes import forget_groups
from demur.core.errors import ConflictError, DemurError
from demur.core.files import remove_abandoned_drafts
from demur.core.settings import Settings
from demur.models import jobs
from demur.models.discovery import find_folders, home_of
from demur.models.version_record import Record, has_versions, version_folder
from demur.models.versions import writing_to

STOP_SECONDS = 20


def stop_retraining(models: Collection[str], settings: Settings) -> bool:
    """Stop the job if it is for one of these models, and wait until its files are free."""
    job = jobs.latest_job(settings) if models else None
    if job is None or job.state != "running" or job.model not in models:
        return False
    with suppress(ConflictError):  # It has ended by itself.
        jobs.stop_job(settings)
    if not jobs.wait_for_end(settings, STOP_SECONDS):
        raise DemurError("The retraining did not stop, and still holds images.", code="job_running")
    return True


def remove_traces(groups: Collection[str], settings: Settings) -> None:
    """Of a retraining that was stopped or killed, and of these groups in any version."""
    for name in find_folders(settings):
        home = home_of(name, settings)
        remove_abandoned_drafts(home)
        if groups and has_versions(home):
            with writing_to(home, settings):
                for version in Record.read(home).versions:
                    forget_groups(version_folder(home, version.number), groups)
