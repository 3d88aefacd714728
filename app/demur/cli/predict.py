"""`demur predict`: assessing files here, through a service or on a cluster, and printing them."""

import base64
import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from demur.bundles.bundle import Bundle
from demur.cli.options import DeviceOption, ModelStoreOption
from demur.core.assessment import HEATMAP
from demur.core.errors import DemurError, ImageError, OptionError
from demur.core.settings import Settings, read_settings
from demur.core.tags import read_part
from demur.images.folders import walk_images
from demur.models.bulk import FILES_A_BATCH, Outcomes, assess_files
from demur.models.discovery import find_bundle
from demur.models.loading import open_predictor
from demur.runtime.inputs import input_of
from demur.tables import as_cell
from demur.tasks import AnyAssessment, open_task
from demur.tasks.showing import Output
from demur.tasks.task import Task

# An image's name, its outcome, and the files that its pictures were written to.
Row = tuple[str, AnyAssessment | DemurError, dict[str, str]]

# Their replies are all in memory at once.
FILES_A_BATCH_WITH_PICTURES = 4


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    model: Annotated[
        str | None, Option(metavar="BUNDLE", help="A bundle's folder, or its name in the store.")
    ] = None,
    policy: Annotated[str | None, Option(help="Default: the model's default.")] = None,
    samples: Annotated[int | None, Option(help="Draws an image. Default: the model's.")] = None,
    tag: Annotated[
        list[str] | None,
        Option(metavar="NAME:VALUE", help="A tag of every image, such as site:north. Repeatable."),
    ] = None,
    format: Annotated[Literal["table", "jsonl", "csv"], Option(help="How to print.")] = "table",
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder for the heatmaps, and any masks and maps."),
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
    part = read_part(tag)
    if url:
        assessing = _by_service(url, model, policy, samples, part, queue=not no_queue)
    elif ray:
        assessing = _on_ray(ray, settings, model, policy, samples, part, ray_gpus)
    else:
        assessing = _locally(settings, model, policy, samples, part)
    stdout = sys.stdout  # Taken now, because --ray redirects sys.stdout.
    total = failed = 0

    def rows(assessor: Assessor, folder: PictureFolder | None) -> Iterator[Row]:
        nonlocal total, failed
        outcomes = assessor.assess(_files(paths), folder.include if folder else ())
        for file, outcome in _with_progress(outcomes, paths, stdout):
            total += 1
            written = {}
            if isinstance(outcome, DemurError):
                failed += 1
            elif folder:
                written = folder.write(file, outcome)
            yield _name(file), outcome, {name: _name(path) for name, path in written.items()}

    printer = {"table": _print_table, "jsonl": _print_jsonl, "csv": _print_csv}[format]
    with assessing as assessor:
        if next(_files(paths), None) is None:
            raise ImageError(f"There is no image in {', '.join(map(str, paths))}.")
        task = open_task(assessor.task, assessor.classes)
        folder = PictureFolder(out, paths, task) if out else None
        printer(rows(assessor, folder), task, stdout)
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


def _print_table(rows: Iterable[Row], task: Task, out: TextIO) -> None:
    heading = task.heading()
    print(f"{'decision':8}  {heading}  {'score':>6}  file", file=out)
    for file, row, _ in rows:
        if isinstance(row, DemurError):
            line = f"{'error':8}  {'':{len(heading)}}  {'':6}  {file}: {row}"
        else:
            referral = row.referral
            score = "" if referral.value is None else f"{referral.value:.3f}"
            decision = "refer" if referral.refer else "accept"
            why = f" ({', '.join(referral.reasons)})" if referral.refer else ""
            line = f"{decision:8}  {task.answer_text(row)}  {score:>6}  {file}{why}"
            line += task.remark(row)
        print("".join(letter if letter.isprintable() else "?" for letter in line), file=out)


def _print_jsonl(rows: Iterable[Row], task: Task, out: TextIO) -> None:
    picture_fields = {each.extra for each in _pictures(task).values() if each.extra}
    for file, row, pictures in rows:
        fields: dict[str, Any]
        if isinstance(row, DemurError):
            fields = {"error": {"code": row.code, "detail": str(row)}}
        else:
            fields = row.model_dump(mode="json", exclude=picture_fields)
        if pictures:
            fields["pictures"] = pictures
        print(json.dumps({"file": file, **fields}), file=out)


def _print_csv(rows: Iterable[Row], task: Task, out: TextIO) -> None:
    writer = csv.DictWriter(out, task.columns(), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for file, row, pictures in rows:
        cells = {"error": str(row)} if isinstance(row, DemurError) else task.cells(row)
        named = {"file": file, **cells, **pictures}
        writer.writerow({column: as_cell(cell) for column, cell in named.items()})


def _pictures(task: Task) -> dict[str, Output]:
    own = {name: output for name, output in task.outputs.items() if output.is_picture}
    return own | {HEATMAP: Output("BYTES", lambda reply: [reply.heatmap], extra=HEATMAP)}


class PictureFolder:
    """Where `--out` writes: `a/b.jpg` gets `a/b_mask.png`. It overwrites nothing."""

    def __init__(self, folder: Path, paths: Sequence[Path], task: Task) -> None:
        self._folder = folder
        self._pictures = _pictures(task)
        self.include = tuple(sorted({each.extra for each in self._pictures.values() if each.extra}))
        # A user's own masks are often named just as these are.
        if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
            raise OptionError(f"--out must be a new or empty folder, and {folder} is not.")
        if any(path.is_dir() and folder.resolve().is_relative_to(path.resolve()) for path in paths):
            raise OptionError("--out is inside a folder of images, where it would be read in turn.")
        self._root = Path(
            os.path.commonpath(_absolute(path if path.is_dir() else path.parent) for path in paths)
        )
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, image: Path, reply: AnyAssessment) -> dict[str, Path]:
        """Return each picture's file, by the picture's name."""
        place = self._folder / _absolute(image).relative_to(self._root)
        place.parent.mkdir(parents=True, exist_ok=True)
        texts = {name: output.read(reply)[0] for name, output in self._pictures.items()}
        # Images that differ only in their ending would share a name.
        for number in count(1):
            stem = place.stem if number == 1 else f"{place.stem}-{number}"
            files = {name: place.with_name(f"{stem}_{name}.png") for name in texts if texts[name]}
            if not any(file.exists() for file in files.values()):
                break
        for name, file in files.items():
            file.write_bytes(base64.b64decode(texts[name]))
        return files


def _absolute(path: Path) -> Path:
    """Without `..`, which could lead out of the folder, and without following links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


@dataclass(frozen=True)
class Assessor:
    """A model, wherever it runs."""

    task: str
    classes: tuple[str, ...]
    # Takes the files, and the extras to include in their replies.
    assess: Callable[[Iterator[Path], tuple[str, ...]], Outcomes]


def _find_image_model(model: str | None, settings: Settings) -> Bundle:
    bundle = find_bundle(model, settings)
    input_of(bundle).check_kind(has_scores=False)
    return bundle


@contextmanager
def _locally(
    settings: Settings, model: str | None, policy: str | None, samples: int | None, part: str
) -> Iterator[Assessor]:
    predictor = open_predictor(_find_image_model(model, settings), settings)
    predictor.check_options(policy, samples)
    yield Assessor(
        predictor.bundle.manifest.task,
        predictor.classes,
        lambda files, include: assess_files(predictor, files, policy, samples, include, part),
    )


@contextmanager
def _by_service(
    url: str, model: str | None, policy: str | None, samples: int | None, part: str, *, queue: bool
) -> Iterator[Assessor]:
    from demur.client import Client

    def assess(files: Iterator[Path], include: tuple[str, ...]) -> Outcomes:
        size = FILES_A_BATCH_WITH_PICTURES if include else FILES_A_BATCH
        while batch := list(islice(files, size)):
            outcomes = client.predict_many(
                batch,
                model=model,
                policy=policy,
                samples=samples,
                include=include,
                tags=part,
                queue=queue,
            )
            yield from zip(batch, outcomes, strict=True)

    # The key is no flag, because other users of the machine can read a command line.
    with Client(url, os.environ.get("DEMUR_API_KEY")) as client:
        yield Assessor(client.task(model), client.classes(model), assess)


@contextmanager
def _on_ray(
    address: str,
    settings: Settings,
    model: str | None,
    policy: str | None,
    samples: int | None,
    part: str,
    gpus: float,
) -> Iterator[Assessor]:
    if find_spec("ray") is None:
        raise OptionError(
            "--ray needs Demur's 'ray' extra: run pip install \".[ray]\" in its checkout.",
            code="missing_extra",
        )
    from demur.cluster import scoring

    # Loaded here once, so that a bad bundle or option is one clear line before any worker starts.
    bundle = _find_image_model(model, settings)
    on_cpu = settings.model_copy(update={"device": "cpu"})
    open_predictor(bundle, on_cpu).check_options(policy, samples)
    job = scoring.Job(
        bundle.folder.absolute(), bundle.policy_versions, settings, policy, samples, part=part
    )
    with scoring.connected(address):
        yield Assessor(
            bundle.manifest.task,
            bundle.manifest.classes,
            lambda files, include: scoring.assess(replace(job, include=include), files, gpus),
        )
