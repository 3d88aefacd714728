"""Arguments and options that several commands share."""

import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from demur.bundles.passes import MOST_VIEWS
from demur.core.errors import NotFoundError, OptionError, StorageError
from demur.core.settings import Device, read_settings

ModelStoreOption = Annotated[
    Path | None,
    Option(
        envvar="DEMUR_MODEL_STORE", metavar="DIR", help="Bundles, in place of the shipped ones."
    ),
]
DeviceOption = Annotated[
    Device | None,
    Option(envvar="DEMUR_DEVICE", help="The default, auto, takes CUDA when it works."),
]
TagFilterOption = Annotated[
    list[str] | None, Option(metavar="NAME:VALUE", help="Only images with this tag. Repeatable.")
]
BundleArgument = Annotated[str, Argument(help="A bundle's folder, or its name in the store.")]
SkipUnreadableOption = Annotated[
    bool, Option("--skip-unreadable", help="Go on without images that are missing or damaged.")
]
ViewsOption = Annotated[
    int,
    Option(
        min=1,
        max=MOST_VIEWS,
        help="Draw from this many mirrored, turned or shifted views, each at the cost of a pass.",
    ),
]
Int8Option = Annotated[
    bool, Option("--int8", help="Compute the trunk in 8-bit integers: faster on many CPUs.")
]
NoImagesOption = Annotated[
    bool, Option("--no-images", help="Leave the galleries out of the report.")
]
KeepExamplesOption = Annotated[
    bool,
    Option(
        "--keep-examples",
        help="Keep small copies of training images in the bundle, for reviewers to compare with.",
    ),
]
MaxUnfamiliarOption = Annotated[
    str | None,
    Option(
        metavar="RATE",
        help="The share of ordinary images that may be referred as unfamiliar. Default: 7%.",
    ),
]
MinDiceOption = Annotated[
    float | None, Option(help="Segmentation: a mask with a lower Dice is wrong. Default: 0.8.")
]
SweepImagesOption = Annotated[
    int, Option(min=0, help="Images in the report's sweeps of noise and T; 0 leaves them out.")
]

DatabaseOption = Annotated[
    str | None,
    Option(
        envvar="DEMUR_DATABASE",
        metavar="URL",
        help="postgresql://USER:PASSWORD@HOST/NAME. Default: SQLite in your data folder.",
    ),
]


def check_limits(
    min_dice: float | None, tolerance: float | None, intensity_range: tuple[float, float] | None
) -> None:
    if intensity_range and not -1e30 < intensity_range[0] < intensity_range[1] < 1e30:
        raise OptionError("--intensity-range must rise from black to white.")
    if min_dice is not None and not 0 < min_dice <= 1:
        raise OptionError(f"--min-dice must be above 0 and at most 1, not {min_dice:g}.")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise OptionError(f"--tolerance must be a number above 0, not {tolerance:g}.")


def read_rate(text: str) -> float:
    number = text.strip().replace(",", ".")
    try:
        rate = round(float(number[:-1]) / 100, 12) if number.endswith("%") else float(number)
    except ValueError:
        rate = math.nan
    if not 1e-6 <= rate <= 1 - 1e-9:
        raise OptionError(f"'{text}' is not a rate between 0 and 1, such as 0.02 or 2%.")
    return rate


if TYPE_CHECKING:
    from demur.storage.database import Database


@contextmanager
def opened(url: str | None, *, create: bool = False) -> Iterator["Database"]:
    from demur.storage.database import Database

    with closing(Database(read_settings(database=url))) as database:
        if not create and not database.exists:
            raise NotFoundError(f"There is no database at {database.name}.")
        database.prepare()
        yield database


def log_copying(
    database: "Database", action: str, model: str | None = None, **details: object
) -> None:
    """Log a command that only reads. A full disk must not prevent it, being a reason to run it."""
    from demur.models.versions import user
    from demur.storage.events import record_event

    try:
        with database.writing() as connection:
            record_event(connection, user(), action, model, details)
    except StorageError as error:
        print(f"Warning: this is not in the log of events. {error}", file=sys.stderr)
