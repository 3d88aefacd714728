"""`demur models`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from demur.cli.options import DatabaseOption, ModelStoreOption, TagFilterOption, opened
from demur.core.errors import BundleError, NotFoundError, StorageError
from demur.core.settings import read_settings
from demur.core.tags import describe_part, read_part
from demur.core.text import NOTE_LENGTH, repaired
from demur.models import versions
from demur.models.discovery import list_bundles
from demur.models.schemas import ModelVersions, PairedCounts, Version

if TYPE_CHECKING:
    from sqlalchemy import Connection

app = Typer(help="Hold and resume a model, and manage its versions.", no_args_is_help=True)

NameArgument = Annotated[str, Argument(help="The name that callers ask for.")]


@app.command("list")
def show(
    name: Annotated[str | None, Argument(help="Only this model, with its history.")] = None,
    model_store: ModelStoreOption = None,
    database: DatabaseOption = None,
) -> None:
    """Show each model's versions, and how its challenger compares."""
    from demur.monitor.guard.state import read_states
    from demur.review.challenger.overview import describe_versions

    settings = read_settings(model_store=model_store)
    with _reading(database) as connection:
        for each in [name] if name else list_bundles(settings):
            try:
                model = describe_versions(each, settings, connection)
            except BundleError as error:
                print(f"{each}\n  {error}")
                continue
            print(*_lines(model), sep="\n")
            states = read_states(connection, each).values() if connection else ()
            for placed in (state.hold for state in states if state.hold):
                since = f"{placed.at:%Y-%m-%d %H:%M} UTC"
                print(f"  {placed.what()} is held since {since}. {placed.why()}")
            for change in model.history if name else ():
                print(f"  {change.at:%Y-%m-%d %H:%M} UTC  {change.by}: {change.describe()}")


@app.command()
def add(
    name: NameArgument,
    bundle: Annotated[Path, Argument(help="A bundle's folder. It is copied.")],
    model_store: ModelStoreOption = None,
) -> None:
    """Add a bundle as the challenger. The first version of a new name goes into service."""
    added = versions.add_version(name, bundle, read_settings(model_store=model_store))
    role = "in service, as a new model" if added.number == 1 else "the challenger"
    print(f"{_named(name, added)} is {role}.")


@app.command()
def promote(
    name: NameArgument,
    version: Annotated[
        str | None, Argument(help="Its number or its hash. Default: the challenger.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Even if callers lose a policy, a guarantee or a class.")
    ] = False,
    model_store: ModelStoreOption = None,
    database: DatabaseOption = None,
) -> None:
    """Put a version in service."""
    from demur.review.challenger.overview import policies_in_use

    settings = read_settings(model_store=model_store)
    with _reading(database) as connection:
        in_use = policies_in_use(name, connection)
    promoted = versions.promote(name, settings, version, force=force, in_use=in_use)
    print(f"{_named(name, promoted)} is in service.")


@app.command()
def rollback(name: NameArgument, model_store: ModelStoreOption = None) -> None:
    """Go back to the version that served before."""
    restored = versions.rollback(name, read_settings(model_store=model_store))
    print(f"{_named(name, restored)} is in service again.")


@app.command()
def dismiss(name: NameArgument, model_store: ModelStoreOption = None) -> None:
    """End the challenger's trial without promoting it."""
    dismissed = versions.dismiss(name, read_settings(model_store=model_store))
    print(f"{_named(name, dismissed)} is no longer the challenger.")


@app.command()
def hold(
    name: NameArgument,
    note: Annotated[str | None, Option(help="Why. Pages and the webhook show it.")] = None,
    since: Annotated[
        datetime | None,
        Option(help="When the trouble began, in UTC. Default: as the audits suggest."),
    ] = None,
    tag: TagFilterOption = None,
    model_store: ModelStoreOption = None,
    database: DatabaseOption = None,
) -> None:
    """Have the service refer every image, until the model is resumed."""
    from demur.monitor.guard import holds
    from demur.monitor.ledger.streams import stream_ids_of
    from demur.review.recall import report

    settings, began = read_settings(model_store=model_store), since and since.replace(tzinfo=UTC)
    with opened(database, create=settings.storage == "off") as store, store.writing() as connection:
        if not stream_ids_of(connection, name):
            versions.folder_of(name, settings)  # It refuses a mistyped name.
        note = note and repaired(note)[:NOTE_LENGTH]
        placed = holds.hold(connection, name, versions.user(), note, began, read_part(tag))
        held = report(connection, placed)
    print(f"{held.what()} is held, in the database {store.name}.")
    print(
        f"{held.answered_alone:,} answers went out alone since {held.since:%Y-%m-%d %H:%M} UTC, "
        "when the trouble probably began. /models lists them."
    )


@app.command()
def resume(
    name: NameArgument,
    tag: TagFilterOption = None,
    model_store: ModelStoreOption = None,
    database: DatabaseOption = None,
) -> None:
    """Let a held model answer alone again."""
    from demur.monitor.guard import holds

    bundle = versions.in_service(name, read_settings(model_store=model_store))
    part = read_part(tag)
    with opened(database) as store, store.writing() as connection:
        holds.resume(connection, bundle, versions.user(), part)
    print(f"{name} answers alone again{f', for {describe_part(part)}' if part else ''}.")


@app.command()
def forget(name: NameArgument, database: DatabaseOption = None) -> None:
    """Let the service start without a model's versions, after you have removed them."""
    from demur.models import known_versions
    from demur.storage.events import record_event

    with opened(database) as store, store.writing() as connection:
        known_versions.forget(connection, name)
        record_event(connection, versions.user(), "model.forgotten", name)
    print(f"The database no longer expects versions of {name}.")


@contextmanager
def _reading(url: str | None) -> Iterator["Connection | None"]:
    """Versions must be manageable while there is no database, or while it is down."""
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(stack.enter_context(opened(url)).reading())
        except (NotFoundError, StorageError):
            connection = None
        yield connection


def _named(name: str, version: Version) -> str:
    return f"Version {version.number} of {name} ({version.model_version})"


def _lines(model: ModelVersions) -> Iterator[str]:
    yield model.name
    for version in reversed(model.versions):
        default = version.default_policy
        promise = f"{default}: {version.policies[default].description}" if default else None
        role = version.role.replace("_", " ")
        yield f"  {version.number}  {version.model_version}  {role:10}  {promise or version.damage}"
        if version.role != "challenger":
            continue
        if model.comparison:
            yield _finding("Error", "wrongly accepted", model.comparison.error)
            yield _finding("Workload", "referred", model.comparison.workload)
        for remark in filter(None, [model.no_comparison, *version.objections]):
            yield f"     {remark}"


def _finding(measure: str, verb: str, counts: PairedCounts) -> str:
    waiting = f"; {counts.waiting:,} more are waiting" if counts.waiting else ""
    return (
        f"     {measure}: {counts.finding}. Of {counts.cases:,} sampled cases it {verb} "
        f"{counts.challenger:,}, against {counts.in_service:,}{waiting}."
    )
