"""`demur watch`."""

import os
import re
import signal
import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from demur.core.errors import ImageError, OptionError, ServiceError, StorageError
from demur.core.logs import configure_logs
from demur.core.settings import read_settings
from demur.images import ImageLimits

if TYPE_CHECKING:
    from demur.client.plans import Options
    from demur.watch.sources import Source

# After this, the watcher says what is wrong, and goes on trying.
RETRY_SECONDS = 5
KEY_CODES = ("key_required", "invalid_key")


def watch(
    source: Annotated[str, Argument(help="A folder, s3://BUCKET/FOLDER or dicom://HOST:PORT.")],
    url: Annotated[str, Option(help="The service, whose key is in DEMUR_API_KEY.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the results and the watcher's journal.")],
    once: Annotated[
        bool, Option("--once", help="Send what is there, fetch the verdicts, and stop.")
    ] = False,
    model: Annotated[str | None, Option(help="Default: the service's default.")] = None,
    policy: Annotated[str | None, Option(help="Default: the model's default.")] = None,
    include: Annotated[
        list[str] | None, Option(metavar="EXTRA", help="An extra of each reply, such as mask.")
    ] = None,
    match: Annotated[
        str | None, Option(metavar="REGEX", help="Only files whose paths hold this pattern.")
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="TEXT", help="Default: the path, or a DICOM file's UID.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="TEXT", help="Such as '{folder}' or '{PatientID}'.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="NAME:TEXT", help="Such as 'site:{1}'. Repeatable.")
    ] = None,
    keep_headers: Annotated[
        bool, Option("--keep-headers", help="Send DICOM files with their patients' names.")
    ] = False,
    caller: Annotated[
        list[str] | None, Option(metavar="TITLE", help="Receive only from this AE title.")
    ] = None,
    studies: Annotated[
        bool, Option("--studies", help="Send each DICOM study or subfolder as one study.")
    ] = False,
    quiet: Annotated[
        float, Option(min=0, help="Seconds without a new image after which a study is whole.")
    ] = 30,
    settle: Annotated[
        float, Option(min=0, help="Seconds for which a file must stay the same.")
    ] = 0.5,
    poll: Annotated[float, Option(min=0, help="The fewest seconds between two listings.")] = 1,
) -> None:
    """Send each image in a folder, in a bucket or from a PACS to a service, once."""
    from demur.client import Client
    from demur.watch.journal import Journal
    from demur.watch.pictures import Reading
    from demur.watch.results import OWN_FOLDER, Results
    from demur.watch.sender import Sender
    from demur.watch.sources import log
    from demur.watch.watcher import Timing, Watcher

    settings = read_settings()
    configure_logs(settings.log_format)
    reading = Reading(
        reference=reference,
        group=group,
        tags=tag or (),
        match=_pattern(match or ""),
        studies=studies,
        keep_headers=keep_headers,
        limits=ImageLimits.from_settings(settings),
        study_megabytes=settings.max_request_mb,
    )
    is_receiver = source.startswith("dicom://")
    if (match and is_receiver) or (caller and not is_receiver):
        raise OptionError("--caller is only for a dicom:// source, and --match for the others.")
    if not source.startswith(("dicom://", "s3://")):
        _check_folder(Path(source), out)
    key = os.environ.get("DEMUR_API_KEY")
    options: Options = {"model": model, "policy": policy, "include": include or ()}
    _check_service(url, key, model)
    try:
        with ExitStack() as stack:
            client = stack.enter_context(Client(url, key, retry_seconds=RETRY_SECONDS))
            out.mkdir(parents=True, exist_ok=True)
            (out / OWN_FOLDER).mkdir(mode=0o700, exist_ok=True)
            journal = stack.enter_context(closing(Journal(out / OWN_FOLDER)))
            images = _open_source(source, out / OWN_FOLDER, caller or (), listen=not once)
            stack.callback(images.close)
            sender = Sender(client, key, options, images, reading, journal, Results(out, journal))
            watcher = Watcher(sender, Timing(poll=poll, settle=settle, quiet=quiet))
            if once:
                watcher.run_once()
            else:
                # A container's first process ignores a signal that has no handler.
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                log.info("Watching %s.", source)
                with suppress(KeyboardInterrupt):
                    watcher.run()
    except sqlite3.Error as error:
        raise StorageError(f"The journal in {out} cannot be used: {error}.") from None
    print(f"{sender.answered:,} answered, {sender.refused:,} set aside. The results are in {out}.")
    if once and sender.refused:
        raise ImageError(f"{sender.refused:,} could not be assessed.")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise OptionError(f"--match is no regular expression: {error}.") from None


def _check_folder(source: Path, out: Path) -> None:
    if not source.is_dir():
        raise OptionError(f"{source} is not a folder, nor s3://BUCKET or dicom://HOST:PORT.")
    folder, results = source.resolve(), out.resolve() / "results"
    if results.is_relative_to(folder) or folder.is_relative_to(results):
        raise OptionError("--out must lie outside the folder that is watched.")


def _check_service(url: str, key: str | None, model: str | None) -> None:
    """Refuse a wrong key or model at once. A service that is down is waited for later."""
    from demur.client import Client

    with Client(url, key, timeout=RETRY_SECONDS, retry_seconds=0) as client:
        try:
            client.task(model)
        except ServiceError as error:
            if error.code in KEY_CODES:
                raise ServiceError(f"{error} The watcher reads DEMUR_API_KEY.") from None


def _open_source(source: str, own: Path, callers: Sequence[str], *, listen: bool) -> "Source":
    if source.startswith("s3://"):
        _require("boto3", "s3")
        from demur.watch.bucket import Bucket

        return Bucket(source)
    if source.startswith("dicom://"):
        _require("pynetdicom", "dicom")
        from demur.watch.receiver import Receiver

        receiver = Receiver(own / "received", callers)
        if listen:
            receiver.listen(source)
        return receiver
    from demur.watch.sources import Folder

    return Folder(Path(source))


def _require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise OptionError(
            f"This source needs Demur's '{extra}' extra: run pip install \".[{extra}]\" in its "
            "checkout.",
            code="missing_extra",
        )
