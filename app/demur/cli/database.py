"""Reaching the service's database from a command."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from demur.core.errors import NotFoundError
from demur.core.settings import read_settings

if TYPE_CHECKING:
    from demur.storage.database import Database

DatabaseOption = Annotated[
    str | None,
    Option(
        envvar="DEMUR_DATABASE",
        metavar="URL",
        help="postgresql://USER:PASSWORD@HOST/NAME. Default: SQLite in your data folder.",
    ),
]


@contextmanager
def opened(url: str | None, *, create: bool = False) -> Iterator["Database"]:
    from demur.storage.database import Database

    with closing(Database(read_settings(database=url))) as database:
        if not create and not database.exists:
            raise NotFoundError(f"There is no database at {database.name}.")
        database.prepare()
        yield database
