"""`demur keys`."""

import sys
from datetime import UTC, datetime
from typing import Annotated, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option, Typer

from demur.cli.options import DatabaseOption, opened
from demur.core.errors import OptionError
from demur.core.tags import describe_tags, read_part, tags_of
from demur.models.versions import user

app = Typer(help="Make, list and revoke the keys that open the service.", no_args_is_help=True)

NameArgument = Annotated[str, Argument(help="Whose key it is. Verdicts are signed with it.")]


@app.command()
def create(
    name: NameArgument,
    role: Annotated[Literal["predict", "review", "admin"], Option(help="What it may do.")],
    tag: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:VALUE",
            help="It sees only images with this tag, and its own get it. Repeatable.",
        ),
    ] = None,
    database: DatabaseOption = None,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    from demur.access import keys

    part = read_part(tag)
    if "" in (tag or ()):  # An unset shell variable must not make a key that sees everything.
        raise OptionError("A tag is NAME:VALUE, and cannot be empty.", code="invalid_tag")
    with opened(database, create=True) as store, store.writing() as connection:
        first = not keys.read_all(connection)
        secret = keys.create(connection, name, role, part, by=user())
    print(secret)
    print("Keep it now; it is not shown again.", file=sys.stderr)
    if first:
        print(f"A service on {store.name} now asks everyone for a key.", file=sys.stderr)


@app.command("list")
def show(database: DatabaseOption = None) -> None:
    """Show the name, role and tags of every key, and of every account that has signed in."""
    from demur.access import keys

    table = Table("Name", "Role", "Tags", "Made", "Revoked", box=None, pad_edge=False)
    with opened(database) as store, store.reading() as connection:
        for key in keys.read_all(connection):
            tags = Text(describe_tags(tags_of(key.part)))
            days = _day(key.created_at), _day(key.revoked_at)
            table.add_row(Text(key.name), key.role, tags, *days)
    Console().print(table if table.rows else "There are no keys.")


@app.command()
def revoke(name: NameArgument, database: DatabaseOption = None) -> None:
    """Revoke a key or sign an account out, and hand back the cases that it holds."""
    from demur.access import keys
    from demur.review import claims

    with opened(database) as store, store.writing() as connection:
        key = keys.revoke(connection, name, by=user())
        claims.release_all(connection, name)
    if key.issuer:
        print(f"Signed out {name}, who can sign in again until the provider withdraws their role.")
    else:
        print(f"Revoked the key of {name}.")


def _day(seconds: float | None) -> str:
    return "" if seconds is None else datetime.fromtimestamp(seconds, UTC).date().isoformat()
