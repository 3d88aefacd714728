"""`demur inspect`."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Literal

from rich.cells import cell_len
from typer import Option

from demur.cli.data_options import TaskOption, reads_data
from demur.cli.options import SkipUnreadableOption

if TYPE_CHECKING:
    from demur_training.data import DataRequest

CLASSES_LISTED = 50


@reads_data()
def inspect(
    data: "DataRequest",
    form: Annotated[
        Literal["table", "json"],
        Option("--format", envvar="DEMUR_INSPECT_FORMAT", help="json has the counts alone."),
    ] = "table",
    task: TaskOption = None,
    classes: Annotated[
        str | None, Option(metavar="A,B", help="Names for classes that the data only numbers.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32, help="As for train.")] = 0,
    read_all: Annotated[
        bool, Option("--read-all", help="Decode every image even of a large set.")
    ] = False,
    skip_unreadable: SkipUnreadableOption = False,
) -> None:
    """Show how DATA would be read and split, and what error it could certify."""
    from demur_training.data.inspection import inspect_source
    from demur_training.progress import say
    from demur_training.tasks.reading import find_source

    source = find_source(data)
    # First, since they often explain why files cannot be used.
    for note in source.notes:
        say(_shown(note)) if form == "json" else print(_shown(note), flush=True)
    if classes:
        source = source.with_classes([name.strip() for name in classes.split(",")])
    found = inspect_source(source, seed=seed, skip_unreadable=skip_unreadable, read_all=read_all)
    if form == "json":
        say(_shown("\n".join(found.findings)))
        print(
            json.dumps({"classes": found.classes if source.classes else {}, "splits": found.splits})
        )
        return
    rows = [
        [_shown(name), *(f"{count:,}" for count in counts)] for name, counts in found.table.items()
    ]
    if len(rows) > CLASSES_LISTED:
        rows[CLASSES_LISTED:] = [[f"and {len(rows) - CLASSES_LISTED:,} more"]]
    totals = (found.images, *found.splits.values())
    rows = [[found.heading, "images", *found.splits], *rows, ["all", *(f"{n:,}" for n in totals)]]
    width = max(cell_len(row[0]) for row in rows)
    if source.notes:
        print()
    for name, *cells in rows:
        print(name + " " * (width - cell_len(name)) + "".join(f"{cell:>13}" for cell in cells))
    print("", *map(_shown, found.findings), sep="\n")


def _shown(text: str) -> str:
    """With the codes that would steer a terminal spelt out."""
    return re.sub(r"[\0-\x09\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)
