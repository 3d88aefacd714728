"""`demur backup` and `demur restore`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.cli.database import DatabaseOption, opened


def backup(
    file: Annotated[Path, Argument(help="A new file.")], database: DatabaseOption = None
) -> None:
    """Copy cases, images, verdicts, counts and keys into one file, while the service runs."""
    from demur.storage.backup import back_up

    with opened(database) as opened_database, _bar("Backing up") as progress:
        cases = back_up(opened_database, file, progress)
    print(f"Wrote {cases:,} cases to {file}.")


def restore(
    file: Annotated[Path, Argument(help="What `demur backup` wrote.")],
    database: DatabaseOption = None,
    allow_damage: Annotated[
        bool,
        Option(
            "--allow-damage",
            envvar="DEMUR_RESTORE_ALLOW_DAMAGE",
            help="Restore a backup whose checksums fail, and list what is damaged.",
        ),
    ] = False,
) -> None:
    """Fill a new, empty database from a backup of either kind of database."""
    from demur.storage import backup as backups

    with opened(database, create=True) as opened_database, _bar("Restoring") as progress:
        cases, damaged = backups.restore(file, opened_database, progress, allow_damage=allow_damage)
    for part in damaged:
        print(f"Damaged: {part}")
    print(f"Restored {cases:,} cases into {opened_database.name}.")


@contextmanager
def _bar(description: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
