"""`retraining.json`: where a bundle's data is, and how it was trained.

A bundle is passed on, so it holds only hashes of paths, which this machine alone can look up.
"""

import hashlib
import json
import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from demur.bundles import Bundle
from demur.core.errors import DataError, OptionError
from demur.core.files import write_atomically
from demur.core.settings import read_settings
from demur_training.data import DataRequest, Split
from demur_training.data.history import History
from demur_training.data.request import PATH_FLAGS
from demur_training.options import TrainOptions
from demur_training.progress import warn

ORIGIN = "retraining.json"
# These say nothing about the network, or would not fit the data once verdicts are added to it.
NOT_KEPT = ("data", "out", "device", "classes", "skip_unreadable", "succeeds", "training_images")
OF_ANY_NETWORK = (
    "normal",
    "minutes",
    "seed",
    "samples",
    "views",
    "members",
    "then",
    "colour",
    "resize",
    "intensity_range",
    "show_images",
    "keep_examples",
    "max_unfamiliar",
)
LENGTHS = {"minutes", "epochs"}
HIDDEN = re.compile(r"local:([0-9a-f]{32})")
FOLDER = "paths"


class Origin(BaseModel):
    # The fields of the `DataRequest`.
    data: dict[str, Any] | None = None
    # The options of `demur train` that were given. None if Demur did not train the network.
    training: dict[str, Any] | None = None
    show_images: bool = True
    # False once the traffic has become unlike the data, which may then train but not certify.
    data_is_fair: bool = True
    fair_since: float = 0
    # If the bundle has more calibration images by now, a policy is about some other data.
    calibration_images: int | None = None
    # As `demur retrain` was given it. Otherwise the bundle's policies say what its tags are.
    tag_column: tuple[str, ...] = Field((), exclude=True)

    @classmethod
    def of(cls, bundle: Bundle) -> "Origin":
        if not (bundle.folder / ORIGIN).exists():
            return cls()
        try:
            stored = cls.model_validate_json((bundle.folder / ORIGIN).read_bytes())
        except ValidationError as error:
            raise bundle.damaged(ORIGIN, error.errors()[0]["msg"]) from error
        return cls(**look_up(stored.model_dump()))

    @property
    def request(self) -> DataRequest | None:
        if self.data is None:
            return None
        if HIDDEN.search(json.dumps(self.data)):
            raise DataError(
                "This model was made on another machine, or by another user, and a bundle does not "
                "say where its data is. Name it with `demur retrain NAME --data DATA`."
            )
        flags = {name: value for name, value in self.data.items() if name != "paths"}
        return DataRequest(tuple(self.data["paths"]), **flags)

    def with_data(self, request: DataRequest) -> "Origin":
        untagged = replace(request, tag_column=(), known_tags=None, source=None)
        data = {name: value for name, value in vars(untagged).items() if value}
        # `cifar10` may be a name to download.
        data["paths"] = [_absolute(path) for path in request.paths]
        data |= {name: _absolute(data[name]) for name in PATH_FLAGS if name in data}
        return self.model_copy(update={"data": data if request.paths else None})

    def with_flags(self, bundle: Bundle, data: DataRequest, flags: dict[str, Any]) -> "Origin":
        """This origin, changed as the flags of `demur retrain` ask."""
        origin, manifest = self.model_copy(update={"tag_column": data.tag_column}), bundle.manifest
        if data.paths:
            origin = origin.with_data(data).model_copy(update={"calibration_images": None})
        is_imported = manifest.method or manifest.cascade
        if data.paths and self.training is None and manifest.takes_images and not is_imported:
            form = manifest.preprocessing
            kept: dict[str, Any] = {"colour": form.colour, "intensity_range": form.intensity_range}
            kept |= {"normal": manifest.classes[0]} if manifest.normal else {}
            origin = origin.model_copy(update={"training": kept})
        given = {name: value for name, value in flags.items() if value}
        if not given:
            return origin
        training = origin.training
        if training is None:
            raise OptionError(
                f"--{next(iter(given))} is for a model that Demur trains, and whose data it knows."
            )
        if given.get("net") not in (None, training.get("net")):
            training = {name: training[name] for name in OF_ANY_NETWORK if name in training}
        if given.keys() & LENGTHS:
            training = {name: value for name, value in training.items() if name not in LENGTHS}
        return origin.model_copy(update={"training": training | given})

    def tag_names(self, bundle: Bundle) -> tuple[str, ...]:
        """Those that the bundle's successor is to be certified by."""
        return DataRequest((), tag_column=self.tag_column, known_tags=bundle.tag_names).tag_names

    def was_calibrated_since(self, bundle: Bundle) -> bool:
        return self.calibration_images not in (None, _calibration_images(bundle))

    def train_options(self, **more: Any) -> TrainOptions:
        known = {field.name for field in fields(TrainOptions)}
        kept: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in (self.training or {}).items()
            if name in known
        }
        if "earlier_run" in kept:
            kept["earlier_run"] = Path(kept["earlier_run"])
        return TrainOptions(**kept | more)

    def write(self, folder: Path) -> None:
        count = _calibration_images(Bundle.open(folder))
        current = self.model_copy(update={"calibration_images": count})
        write_atomically(
            folder / ORIGIN, json.dumps(hide(current.model_dump(mode="json")), indent=2) + "\n"
        )


def remember_training(options: TrainOptions) -> None:
    given = {}
    for field in fields(options):
        value = getattr(options, field.name)
        if field.name not in NOT_KEPT and value != field.default:
            given[field.name] = str(value.absolute()) if isinstance(value, Path) else value
    origin = Origin(training=given, show_images=options.show_images)
    origin.with_data(DataRequest.of(options.data)).write(options.out)


def remember_copy(original: Bundle, out: Path, **options: Any) -> None:
    """So that the copy at `out` is retrained as the original would be, but with these options."""
    origin = Origin.of(original)
    if origin.training is not None:
        origin = origin.model_copy(update={"training": origin.training | options})
    if origin.data:
        origin.write(out)


def remember_import(out: Path, data: DataRequest, show_images: bool) -> None:
    Origin(show_images=show_images).with_data(data).write(out)


def _absolute(path: str) -> str:
    return str(Path(path).absolute()) if Path(path).exists() else path


def _calibration_images(bundle: Bundle) -> int:
    return len(History.of(bundle).used[Split.CALIBRATION])


def hide(value: Any) -> Any:
    """A JSON value, with a hash in place of each absolute path, also that of a backbone."""
    if isinstance(value, dict):
        return {name: hide(each) for name, each in value.items()}
    if isinstance(value, list):
        return [hide(each) for each in value]
    if not (isinstance(value, str) and Path(re.sub("^(hf|timm):", "", value)).is_absolute()):
        return value
    digest, folder = hashlib.sha256(os.fsencode(value)).hexdigest()[:32], _folders()[0]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / digest, os.fsencode(value))
    except OSError as error:
        warn(f"Cannot write to {folder}: {error.strerror}. `demur retrain` will need --data.")
    return f"local:{digest}"


def look_up(value: Any) -> Any:
    """The reverse of `hide`. A hash that this machine does not know stays as it is."""
    if isinstance(value, dict):
        return {name: look_up(each) for name, each in value.items()}
    if isinstance(value, list):
        return [look_up(each) for each in value]
    hidden = HIDDEN.fullmatch(value) if isinstance(value, str) else None
    if hidden:
        for folder in _folders():
            if (folder / hidden[1]).is_file():
                return os.fsdecode((folder / hidden[1]).read_bytes())
    return value


def _folders() -> list[Path]:
    """Where the hidden paths may be kept.

    A service may have a data folder of its own, which `demur train` did not know of.
    """
    settings = read_settings()
    usual = settings.model_copy(update={"data_dir": None})
    return [settings.data_folder / FOLDER, usual.data_folder / FOLDER]
