"""`demur backup` and `demur restore`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.cli.options import DatabaseOption, ModelStoreOption, opened
from demur.core.settings import read_settings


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
) -> None:
    """Fill a new, empty database of either kind from a backup, and put back missing models."""
    from demur.models.backups import restore_files
    from demur.storage import backup as backups

    settings, models = read_settings(model_store=model_store), []

    def place_files(names: Sequence[str], read: Callable[[str], Iterator[bytes]]) -> None:
        models.extend(restore_files(names, read, settings))

    with opened(database, create=True) as opened_database, _bar("Restoring") as progress:
        cases, damaged = backups.restore(
            file, opened_database, progress, place_files, allow_damage=allow_damage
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
