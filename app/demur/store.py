"""Finding bundles by name, and holding those that a service has loaded."""

import logging
import os
from pathlib import Path

from demur.bundle import Bundle
from demur.classifier import Classifier
from demur.engine import Device
from demur.errors import BundleError, DeviceError, NotFoundError, OptionError
from demur.manifest import HEAD, MANIFEST, THRESHOLDS, TRUNK
from demur.settings import Settings, read_settings

SHIPPED_DEFAULT = "cifar10"

log = logging.getLogger("demur")


def shipped_store() -> Path:
    """Inside the package when installed from a wheel; at the top of a checkout otherwise."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "model_store"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_store"


def _is_bundle(folder: Path) -> bool:
    # Any one file counts, so that a bundle that lost its manifest is reported, not passed over.
    return any(os.path.exists(folder / name) for name in (MANIFEST, TRUNK, HEAD, THRESHOLDS))  # noqa: PTH110


def list_bundles(settings: Settings) -> dict[str, Path]:
    store = settings.model_store or shipped_store()
    if not store.is_dir():
        raise NotFoundError(f"The model store {store} is not a folder.", code="unknown_store")
    if _is_bundle(store):
        return {store.resolve().name: store.resolve()}
    folders = sorted(path for path in store.iterdir() if not path.name.startswith("."))
    if bundles := {folder.name: folder for folder in folders if _is_bundle(folder)}:
        return bundles
    raise NotFoundError(f"The model store {store} holds no bundle.", code="unknown_store")


def default_name(names: list[str], settings: Settings) -> str | None:
    if settings.default_model:
        return settings.default_model
    if len(names) == 1:
        return names[0]
    store = settings.model_store
    return SHIPPED_DEFAULT if store is None or store.resolve() == shipped_store() else None


def choose_name(name: str | None, names: list[str], settings: Settings) -> str:
    name = name or default_name(names, settings)
    if name is None:
        raise OptionError(f"Name a model: one of {', '.join(names)}.", code="model_required")
    if name not in names:
        raise NotFoundError(
            f"There is no model '{name}'; the store has {', '.join(names)}.", code="unknown_model"
        )
    return name


def find_bundle(model: str | os.PathLike[str] | None, settings: Settings) -> Bundle:
    """Open a bundle given as a folder, or as a name in the store."""
    if model is not None and _is_bundle(Path(model)):
        return Bundle.open(Path(model))
    if model is not None and len(Path(model).parts) != 1:
        raise NotFoundError(f"{model} is not a bundle: it has no {MANIFEST}.", code="unknown_model")
    bundles = list_bundles(settings)
    name = choose_name(None if model is None else os.fspath(model), list(bundles), settings)
    return Bundle.open(bundles[name])


def open_classifier(
    bundle: Bundle, settings: Settings, *, require_noise: bool = True
) -> Classifier:
    def opened(device: Device) -> Classifier:
        classifier = Classifier(
            bundle,
            device,
            threads=settings.threads,
            limits=settings.image_limits,
            max_samples=settings.max_samples,
            gpu=settings.gpu,
        )
        classifier.warm_up(require_noise=require_noise)
        return classifier

    try:
        return opened(settings.device)
    except DeviceError as error:
        if settings.device != "auto":
            raise
        log.warning("Using the CPU. %s", error)
        return opened("cpu")


def load(
    model: str | os.PathLike[str] | None = None, *, device: Device | None = None
) -> Classifier:
    """Load a bundle from a folder or by its name in the store; with neither, the default model."""
    settings = read_settings(device=device)
    return open_classifier(find_bundle(model, settings), settings)


class ModelStore:
    """Every bundle of a store, warmed up. A damaged one is reported, and the others serve."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.classifiers: dict[str, Classifier] = {}
        self.failures: dict[str, BundleError] = {}
        bundles = list_bundles(settings)
        self._names = list(bundles)
        if settings.default_model:
            choose_name(None, self._names, settings)
        for name, folder in bundles.items():
            try:
                self.classifiers[name] = open_classifier(Bundle.open(folder), settings)
            except BundleError as error:
                self.failures[name] = error
        if not self.classifiers:
            raise BundleError(" ".join(map(str, self.failures.values())))
        for name, failure in self.failures.items():
            log.error("Model '%s' is not served: %s", name, failure)

    @property
    def default(self) -> str | None:
        return default_name(self._names, self._settings)

    def get(self, name: str | None) -> Classifier:
        name = choose_name(name, self._names, self._settings)
        if failure := self.failures.get(name):
            raise BundleError(str(failure), code=failure.code)
        return self.classifiers[name]
