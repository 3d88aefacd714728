"""`demur cases`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Option, Typer

from demur.cli.options import DatabaseOption, TagFilterOption, log_copying, opened
from demur.core.tags import read_part

app = Typer(help="Work with the cases of the review queue.", no_args_is_help=True)


@app.command()
def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    random_sample: Annotated[
        bool,
        Option("--random-sample", help="Thin the cases to a random sample, fit for calibration."),
    ] = False,
    model: Annotated[str | None, Option(help="Needed if several models have cases.")] = None,
    since: Annotated[
        datetime | None, Option(help="Only images that came from then on, in UTC.")
    ] = None,
    tag: TagFilterOption = None,
    database: DatabaseOption = None,
) -> None:
    """Write reviewed cases as labels.csv, images/ and any masks/, which `demur train` reads."""
    from demur.review import export as exporting

    start = since.replace(tzinfo=UTC).timestamp() if since else 0
    console = Console(stderr=True)
    with opened(database) as store, store.reading() as connection:
        chosen = exporting.choose(
            connection, model=model, since=start, random_sample=random_sample, part=read_part(tag)
        )
        exported = [*chosen.labelled, *chosen.unknown]
        log_copying(store, "cases.exported", chosen.latest.model.name, cases=exported)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Exporting", total=len(chosen.labelled))
            exporting.write(connection, chosen, out, lambda: progress.advance(task))
    print(f"Wrote {len(chosen.labelled):,} cases to {out / exporting.LABELS}.")
    for remark in chosen.remarks:
        print(remark)
    if chosen.sampling == "reviewed":
        print("These are mostly hard images: train on them, but calibrate on --random-sample.")


@app.command()
def compact(database: DatabaseOption = None) -> None:
    """Rewrite the database, so that its files keep no bytes of what was erased.

    It needs room for a second copy, and the service can store nothing meanwhile.
    """
    with opened(database) as store:
        store.compact()
    print(f"Rewrote {store.name}.")
