"""`demur backup` and `demur restore`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.cli.options import DatabaseOption, ModelStoreOption, log_copying, opened
from demur.core.settings import read_settings

if TYPE_CHECKING:
    from sqlalchemy import Connection


def backup(
    file: Annotated[Path, Argument(help="A new file.")],
    database: DatabaseOption = None,
    model_store: ModelStoreOption = None,
) -> None:
    """Copy the database, the models and their versions into one file, while the service runs."""
    from demur.models.backups import files_to_back_up
    from demur.models.discovery import find_folders
    from demur.models.known_versions import require_known
    from demur.storage.backup import back_up

    settings = read_settings(model_store=model_store)
    with opened(database) as opened_database, _bar("Backing up") as progress:
        with opened_database.reading() as connection:
            require_known(connection, settings)
        log_copying(opened_database, "backup.begun")
        cases = back_up(opened_database, file, progress, files_to_back_up(settings))
    print(f"Wrote {cases:,} cases to {file}.")
    print(f"With it, these models can be served again: {', '.join(find_folders(settings))}.")


def restore(
    file: Annotated[Path, Argument(help="What `demur backup` wrote.")],
    database: DatabaseOption = None,
    model_store: ModelStoreOption = None,
    allow_damage: Annotated[
        bool,
        Option(
            "--allow-damage",
            envvar="DEMUR_RESTORE_ALLOW_DAMAGE",
            help="Restore a backup whose checksums fail, and list what is damaged.",
        ),
    ] = False,
    previous: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="The database that this one replaces, if it can still be read. Its "
            "log is taken over, and what it has erased, revoked or held stays so.",
        ),
    ] = None,
) -> None:
    """Fill a new, empty database of either kind from a backup, and put back missing models."""
    from demur.models.backups import restore_files
    from demur.models.traces import remove_traces
    from demur.models.versions import user
    from demur.review.restoring import Repeated, catch_up
    from demur.storage import backup as backups
    from demur.storage.events import record_event

    settings, models, repeated = read_settings(model_store=model_store), [], Repeated()

    def place_files(names: Sequence[str], read: Callable[[str], Iterator[bytes]]) -> None:
        models.extend(restore_files(names, read, settings))

    def finish(restored: "Connection") -> None:
        nonlocal repeated
        summary = "What was erased or revoked since the backup is back."
        if replaced:
            repeated = catch_up(restored, replaced)
            summary = "What was erased or revoked since the backup stays so."
        if repeated.groups:
            remove_traces(repeated.groups, settings)
        record_event(restored, user(), "backup.restored", details={"summary": summary})

    with ExitStack() as stack:
        replaced = (
            stack.enter_context(stack.enter_context(opened(previous)).reading())
            if previous
            else None
        )
        opened_database = stack.enter_context(opened(database, create=True))
        progress = stack.enter_context(_bar("Restoring"))
        cases, damaged = backups.restore(
            file, opened_database, progress, place_files, allow_damage=allow_damage, finish=finish
        )
        if repeated.answers or repeated.groups:
            opened_database.compact()
    if previous:
        print(
            f"Erased {repeated.answers:,} answers again, and revoked {repeated.keys:,} keys again."
        )
    else:
        print(
            "Warning: whatever was erased or revoked since this backup is back. Do that again, "
            "or restore anew with --previous.",
            file=sys.stderr,
        )
    if models:
        print(f"Restored these models: {', '.join(models)}.")
    for part in damaged:
        print(f"Damaged: {part}")
    print(f"Restored {cases:,} cases into {opened_database.name}.")


@contextmanager
def _bar(description: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
