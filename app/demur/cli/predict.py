"""`demur predict`."""

import csv
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.bulk import assess_files
from demur.classifier import Classifier
from demur.cli.options import DeviceOption, ModelStoreOption
from demur.errors import DemurError, ImageError
from demur.images.folders import walk_images
from demur.results import Assessment
from demur.scores import SIX_SCORES
from demur.settings import read_settings
from demur.spreadsheet import as_text
from demur.store import find_bundle, open_classifier

Row = tuple[str, Assessment | DemurError]


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    model: Annotated[
        str | None, Option(metavar="BUNDLE", help="A bundle's folder, or its name in the store.")
    ] = None,
    policy: Annotated[str | None, Option(help="Default: the model's default.")] = None,
    samples: Annotated[int | None, Option(help="T. Default: the model's own.")] = None,
    format: Annotated[Literal["table", "jsonl", "csv"], Option(help="How to print.")] = "table",
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Assess images without a server. A bad file is reported, and the rest go on."""
    settings = read_settings(model_store=model_store, device=device)
    classifier = open_classifier(find_bundle(model, settings), settings)
    classifier.check_options(policy, samples)
    if next(_files(paths), None) is None:
        raise ImageError(f"There is no image in {', '.join(map(str, paths))}.")

    failed: Counter[bool] = Counter()

    def rows() -> Iterator[Row]:
        for file, outcome in assess_files(classifier, _with_progress(paths), policy, samples):
            failed[isinstance(outcome, DemurError)] += 1
            yield _shown(file), outcome

    {"table": _print_table, "jsonl": _print_jsonl, "csv": _print_csv}[format](rows(), classifier)
    if failed[True]:
        raise ImageError(f"{failed[True]:,} of {failed.total():,} files could not be assessed.")


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    return (file for path in paths for file in (walk_images(path) if path.is_dir() else [path]))


def _with_progress(paths: Sequence[Path]) -> Iterator[Path]:
    # Rows on the same terminal already show progress.
    if sys.stdout.isatty() or not sys.stderr.isatty():
        yield from _files(paths)
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(_files(paths), sum(1 for _ in _files(paths)), description="Assessing")


def _shown(file: Path) -> str:
    """A name that is not valid UTF-8 must not end the run."""
    return str(file).encode(errors="backslashreplace").decode()


def _print_table(rows: Iterable[Row], classifier: Classifier) -> None:
    width = min(40, max(map(len, (*classifier.classes, "label"))))
    print(f"{'decision':8}  {'label':{width}}  probability  {'score':>6}  file")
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
        print("".join(letter if letter.isprintable() else "?" for letter in line))


def _print_jsonl(rows: Iterable[Row], classifier: Classifier) -> None:
    for file, row in rows:
        if isinstance(row, DemurError):
            print(json.dumps({"file": file, "error": {"code": row.code, "detail": str(row)}}))
        else:
            print(json.dumps({"file": file, **row.model_dump(mode="json")}))


def _print_csv(rows: Iterable[Row], classifier: Classifier) -> None:
    columns = ["file", "label", "probability", "refer", "reasons", "policy", *SIX_SCORES]
    columns += [*(f"p_{name}" for name in classifier.classes), "error"]
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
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
                **row.uncertainty.model_dump(),
                **{f"p_{name}": value for name, value in row.probabilities.items()},
            }
        )
