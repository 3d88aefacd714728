"""`demur predict`."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, TextIO

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.cli import scorers
from demur.cli.options import DeviceOption, ModelStoreOption
from demur.errors import DemurError, ImageError, OptionError
from demur.images.folders import walk_images
from demur.schemas.assessment import Assessment
from demur.schemas.policy import SIX_SCORES
from demur.settings import read_settings
from demur.spreadsheet import as_list, as_text

Row = tuple[str, Assessment | DemurError]


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    model: Annotated[
        str | None, Option(metavar="BUNDLE", help="A bundle's folder, or its name in the store.")
    ] = None,
    policy: Annotated[str | None, Option(help="Default: the model's default.")] = None,
    samples: Annotated[int | None, Option(help="Draws an image. Default: the model's.")] = None,
    format: Annotated[Literal["table", "jsonl", "csv"], Option(help="How to print.")] = "table",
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
    out = sys.stdout  # Taken now, because --ray redirects sys.stdout.
    total = failed = 0

    def rows(scorer: scorers.Scorer) -> Iterator[Row]:
        nonlocal total, failed
        for file, outcome in _with_progress(scorer.assess(_files(paths)), paths, out):
            total += 1
            failed += isinstance(outcome, DemurError)
            # A name that is not valid UTF-8 must not end the run.
            yield str(file).encode(errors="backslashreplace").decode(), outcome

    printer = {"table": _print_table, "jsonl": _print_jsonl, "csv": _print_csv}[format]
    with scoring as scorer:
        if next(_files(paths), None) is None:
            raise ImageError(f"There is no image in {', '.join(map(str, paths))}.")
        printer(rows(scorer), scorer.classes, out)
    if failed:
        raise ImageError(f"{failed:,} of {total:,} files could not be assessed.")


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    return (file for path in paths for file in (walk_images(path) if path.is_dir() else [path]))


def _with_progress(
    outcomes: scorers.Outcomes, paths: Sequence[Path], out: TextIO
) -> scorers.Outcomes:
    # When rows are printed to the terminal, they show the progress themselves.
    if out.isatty() or not sys.stderr.isatty():
        yield from outcomes
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(outcomes, sum(1 for _ in _files(paths)), description="Assessing")


def _print_table(rows: Iterable[Row], classes: Sequence[str], out: TextIO) -> None:
    width = min(40, max(map(len, (*classes, "label"))))
    print(f"{'decision':8}  {'label':{width}}  probability  {'score':>6}  file", file=out)
    for file, row in rows:
        if isinstance(row, DemurError):
            line = f"{'error':8}  {'':{width}}  {'':11}  {'':6}  {file}: {row}"
        else:
            referral, best = row.referral, row.prediction
            figures = f"{'':19}"
            if best.probability is not None and referral.value is not None:
                figures = f"{best.probability:11.1%}  {referral.value:6.3f}"
            decision = "refer" if referral.refer else "accept"
            why = f" ({', '.join(referral.reasons)})" if referral.refer else ""
            line = f"{decision:8}  {best.label:{width}}  {figures}  {file}{why}"
            if row.prediction_set:
                line += f"  set: {', '.join(row.prediction_set)}"
        print("".join(letter if letter.isprintable() else "?" for letter in line), file=out)


def _print_jsonl(rows: Iterable[Row], classes: Sequence[str], out: TextIO) -> None:
    for file, row in rows:
        if isinstance(row, DemurError):
            fields = {"error": {"code": row.code, "detail": str(row)}}
        else:
            fields = row.model_dump(mode="json")
        print(json.dumps({"file": file, **fields}), file=out)


def _print_csv(rows: Iterable[Row], classes: Sequence[str], out: TextIO) -> None:
    columns = ["file", "label", "probability", "refer", "reasons", "policy", *SIX_SCORES]
    columns += [*(f"p_{name}" for name in classes), "error", "prediction_set"]
    columns += ["novelty", "novelty_threshold"]
    writer = csv.DictWriter(out, columns, lineterminator="\n")
    writer.writeheader()
    for file, row in rows:
        if isinstance(row, DemurError):
            writer.writerow({"file": as_text(file), "error": str(row)})
            continue
        writer.writerow(
            {
                "file": as_text(file),
                "label": as_text(row.prediction.label),
                "probability": row.prediction.probability,
                "refer": str(row.referral.refer).upper(),
                "reasons": " ".join(row.referral.reasons),
                "policy": row.referral.policy,
                "prediction_set": as_list(row.prediction_set),
                **row.uncertainty.model_dump(),
                "novelty": row.novelty and row.novelty.value,
                "novelty_threshold": row.novelty and row.novelty.threshold,
                **{f"p_{name}": value for name, value in row.probabilities.items()},
            }
        )
