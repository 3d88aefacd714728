"""Finding bundles by name, and holding those that a service has loaded."""

import logging
import os
from pathlib import Path
from typing import TypeVar

from demur.bundle import Bundle
from demur.classifier import Classifier
from demur.engine import Device
from demur.engine.runtime import CPU
from demur.errors import BundleError, DemurError, DeviceError, NotFoundError, OptionError
from demur.manifest import HEAD, MANIFEST, THRESHOLDS, TRUNK
from demur.settings import Settings, read_settings

SHIPPED_DEFAULT = "cifar10"

log = logging.getLogger("demur")
Held = TypeVar("Held")


def shipped_store() -> Path:
    """Inside the package when installed from a wheel; at the top of a checkout otherwise."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "model_store"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "model_store"


def _is_shipped(settings: Settings) -> bool:
    return settings.model_store is None or settings.model_store.resolve() == shipped_store()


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
    return SHIPPED_DEFAULT if _is_shipped(settings) else None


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
    bundle: Bundle, settings: Settings, *, require_noise: bool = True, cold_on_cpu: bool = False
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
        # A GPU is always tried, since its draws have to be checked against the bundle's.
        if not cold_on_cpu or classifier.engine.provider != CPU:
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


Stamp = tuple[tuple[object, ...], ...]


def _stamp(folder: Path) -> Stamp:
    """Changes whenever a file in the folder does."""
    try:
        states = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.exists()]
    except OSError:
        return ()
    return tuple(
        (name, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
        for name, state in states
    )


class ModelStore:
    """Every bundle of a store. A damaged one is reported, and the others serve.

    A name in both `classifiers` and `failures` has a damaged replacement, and serves as before.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.classifiers: dict[str, Classifier] = {}
        self.failures: dict[str, BundleError] = {}
        bundles = list_bundles(settings)
        if settings.default_model:
            choose_name(None, list(bundles), settings)
        # Fixed from here on, so that adding a model cannot break requests that name none.
        self.default = default_name(list(bundles), settings)
        self._tried = {name: _stamp(folder) for name, folder in bundles.items()}
        self._last_seen = dict(self._tried)
        for name, folder in bundles.items():
            # Few ask for the other shipped model, which would double everyone's memory.
            cold = _is_shipped(settings) and name != self.default
            try:
                bundle = Bundle.open(folder)
                self.classifiers[name] = open_classifier(bundle, settings, cold_on_cpu=cold)
            except BundleError as error:
                self.failures[name] = error
        if not self.classifiers:
            raise BundleError(" ".join(map(str, self.failures.values())))
        for name, failure in self.failures.items():
            log.error("Model '%s' is not served: %s", name, failure)

    def get(self, name: str | None) -> Classifier:
        name, classifiers, failures = name or self.default, self.classifiers, self.failures
        if name in classifiers:
            return classifiers[name]
        if name in failures:
            raise BundleError(str(failures[name]), code=failures[name].code)
        names = ", ".join(sorted(classifiers | failures))
        if name is None:
            raise OptionError(f"Name a model: one of {names}.", code="model_required")
        raise NotFoundError(
            f"There is no model '{name}'; the store has {names}.", code="unknown_model"
        )

    def refresh(self) -> None:
        """Take up what has changed on disk and then stayed the same since the call before.

        The dictionaries are replaced and never altered, since other threads read them.
        """
        try:
            bundles = list_bundles(self._settings)
        except (NotFoundError, OSError):
            return  # A volume that has dropped out is no reason to stop serving.
        seen = {name: _stamp(folder) for name, folder in bundles.items()}
        for name in sorted(seen | self._tried):
            stamp = seen.get(name)
            if stamp == self._tried.get(name) or stamp != self._last_seen.get(name):
                continue
            if stamp is None:
                del self._tried[name]
                self._withdraw(name)
            else:
                self._tried[name] = stamp
                self._replace(name, bundles[name])
        self._last_seen = seen

    def _replace(self, name: str, folder: Path) -> None:
        old = self.classifiers.get(name)
        try:
            bundle = Bundle.open(folder)
            if old and _is_calibrated(old.bundle) and not _is_calibrated(bundle):
                # Most likely a copy cut short, and it would refer every image.
                raise BundleError(f"{name} has no {THRESHOLDS}, unlike the model in use.")
            classifier = open_classifier(bundle, self._settings)
        except DemurError as error:
            self.failures = self.failures | {name: BundleError(str(error), code=error.code)}
            log.error(
                "Model '%s' %s: %s", name, "stays as it was" if old else "is not served", error
            )
            return
        self.classifiers = self.classifiers | {name: classifier}
        self.failures = _without(self.failures, name)
        log.info("Model %s (%s) is now served.", name, bundle.version)

    def _withdraw(self, name: str) -> None:
        if name in self.classifiers and (name == self.default or len(self.classifiers) == 1):
            log.warning("Model %s has left the store, and is served until a restart.", name)
            return
        self.classifiers = _without(self.classifiers, name)
        self.failures = _without(self.failures, name)
        log.info("Model %s has left the store.", name)


def _is_calibrated(bundle: Bundle) -> bool:
    return any(policy.rule != "none" for policy in bundle.policies.values())


def _without(by_name: dict[str, Held], name: str) -> dict[str, Held]:
    return {other: held for other, held in by_name.items() if other != name}
