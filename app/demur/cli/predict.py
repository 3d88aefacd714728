"""`demur predict`."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.cli import scorers
from demur.cli.options import DeviceOption, ModelStoreOption
from demur.cli.picture_folder import PictureFolder
from demur.core.errors import DemurError, ImageError, OptionError
from demur.core.schemas.replies import AnyAssessment
from demur.core.settings import read_settings
from demur.images.folders import walk_images
from demur.models.bulk import Outcomes
from demur.tables import as_cell
from demur.tasks.outputs import LAYOUTS
from demur.tasks.outputs.layout import Layout

# An image's name, its outcome, and the files that its pictures were written to.
Row = tuple[str, AnyAssessment | DemurError, dict[str, str]]


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    model: Annotated[
        str | None, Option(metavar="BUNDLE", help="A bundle's folder, or its name in the store.")
    ] = None,
    policy: Annotated[str | None, Option(help="Default: the model's default.")] = None,
    samples: Annotated[int | None, Option(help="Draws an image. Default: the model's.")] = None,
    format: Annotated[Literal["table", "jsonl", "csv"], Option(help="How to print.")] = "table",
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="For segmentation: a new folder for the masks and maps."),
    ] = None,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
    url: Annotated[
        str | None, Option(help="Send the images to this service, with the key in DEMUR_API_KEY.")
    ] = None,
    no_queue: Annotated[
        bool, Option("--no-queue", help="With --url: have the service store nothing.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")
    ] = None,
    ray_gpus: Annotated[
        float, Option(min=0, max=1, help="With --ray: the share of a GPU that a worker takes.")
    ] = 0,
) -> None:
    """Assess images locally, through a service or on a cluster. A bad file gets an error row."""
    if url and ray:
        raise OptionError("Give --url or --ray, not both.")
    settings = read_settings(model_store=model_store, device=device)
    if url:
        scoring = scorers.by_service(url, model, policy, samples, queue=not no_queue)
    elif ray:
        scoring = scorers.on_ray(ray, settings, model, policy, samples, ray_gpus)
    else:
        scoring = scorers.locally(settings, model, policy, samples)
    stdout = sys.stdout  # Taken now, because --ray redirects sys.stdout.
    total = failed = 0

    def rows(scorer: scorers.Scorer, folder: PictureFolder | None) -> Iterator[Row]:
        nonlocal total, failed
        outcomes = scorer.assess(_files(paths), folder.include if folder else ())
        for file, outcome in _with_progress(outcomes, paths, stdout):
            total += 1
            written = {}
            if isinstance(outcome, DemurError):
                failed += 1
            elif folder:
                written = folder.write(file, outcome)
            yield _name(file), outcome, {name: _name(path) for name, path in written.items()}

    printer = {"table": _print_table, "jsonl": _print_jsonl, "csv": _print_csv}[format]
    with scoring as scorer:
        if next(_files(paths), None) is None:
            raise ImageError(f"There is no image in {', '.join(map(str, paths))}.")
        layout = LAYOUTS[scorer.task](scorer.classes)
        folder = PictureFolder(out, paths, layout.outputs) if out else None
        printer(rows(scorer, folder), layout, stdout)
    if failed:
        raise ImageError(f"{failed:,} of {total:,} files could not be assessed.")


def _name(file: Path) -> str:
    """A name that is not valid UTF-8 must not end the run."""
    return str(file).encode(errors="backslashreplace").decode()


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    return (file for path in paths for file in (walk_images(path) if path.is_dir() else [path]))


def _with_progress(outcomes: Outcomes, paths: Sequence[Path], out: TextIO) -> Outcomes:
    # When rows are printed to the terminal, they show the progress themselves.
    if out.isatty() or not sys.stderr.isatty():
        yield from outcomes
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(outcomes, sum(1 for _ in _files(paths)), description="Assessing")


def _print_table(rows: Iterable[Row], layout: Layout[Any], out: TextIO) -> None:
    heading = layout.heading()
    print(f"{'decision':8}  {heading}  {'score':>6}  file", file=out)
    for file, row, _ in rows:
        if isinstance(row, DemurError):
            line = f"{'error':8}  {'':{len(heading)}}  {'':6}  {file}: {row}"
        else:
            referral = row.referral
            score = "" if referral.value is None else f"{referral.value:.3f}"
            decision = "refer" if referral.refer else "accept"
            why = f" ({', '.join(referral.reasons)})" if referral.refer else ""
            line = f"{decision:8}  {layout.answer(row)}  {score:>6}  {file}{why}"
            line += layout.remark(row)
        print("".join(letter if letter.isprintable() else "?" for letter in line), file=out)


def _print_jsonl(rows: Iterable[Row], layout: Layout[Any], out: TextIO) -> None:
    for file, row, pictures in rows:
        fields: dict[str, Any]
        if isinstance(row, DemurError):
            fields = {"error": {"code": row.code, "detail": str(row)}}
        else:
            fields = row.model_dump(mode="json", exclude={"mask", "maps"})
        if pictures:
            fields["pictures"] = pictures
        print(json.dumps({"file": file, **fields}), file=out)


def _print_csv(rows: Iterable[Row], layout: Layout[Any], out: TextIO) -> None:
    writer = csv.DictWriter(out, layout.columns(), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for file, row, pictures in rows:
        cells = {"error": str(row)} if isinstance(row, DemurError) else layout.cells(row)
        named = {"file": file, **cells, **pictures}
        writer.writerow({column: as_cell(cell) for column, cell in named.items()})
