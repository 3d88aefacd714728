"""The models that a running service holds, kept in step with the store on disk."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from demur.bundles.bundle import Bundle
from demur.bundles.discovery import (
    VERSIONS,
    choose_name,
    default_name,
    is_shipped,
    list_bundles,
    plain_folders,
)
from demur.bundles.manifest import THRESHOLDS
from demur.bundles.versions import folder_in_service, has_versions, open_in_service
from demur.errors import BundleError, DemurError, NotFoundError
from demur.predictor import Predictor
from demur.registry.loading import open_predictor
from demur.settings import Settings

log = logging.getLogger("demur")
Held = TypeVar("Held")
Stamp = tuple[tuple[object, ...], ...]


def _stamp(folder: Path) -> Stamp:
    """Changes whenever a file in the folder does, or in that of the version in service."""
    with suppress(BundleError):
        folder = folder_in_service(folder)
    try:
        files = [file for file in sorted(folder.iterdir()) if file.name != VERSIONS]
        states = [(file.name, file.stat()) for file in files if file.exists()]
    except OSError:
        return ()
    return tuple(
        (folder, name, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
        for name, state in states
    )


class ModelStore:
    """Every bundle of a store. A damaged one is reported, and the others serve.

    A name in both `predictors` and `failures` has a damaged replacement, and serves as before.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._refreshing = threading.Lock()
        self.predictors: dict[str, Predictor] = {}
        self.failures: dict[str, BundleError] = {}
        bundles = list_bundles(settings)
        if settings.default_model:
            choose_name(settings.default_model, list(bundles))
        # Fixed from here on, so that adding a model cannot break requests that name none.
        self.default = default_name(list(bundles), settings)
        self._tried = {name: _stamp(folder) for name, folder in bundles.items()}
        self._last_seen = dict(self._tried)
        self._superseded: dict[str, Stamp] = {}
        for name, folder in bundles.items():
            # Few ask for the other shipped model, which would double everyone's memory.
            cold = is_shipped(settings) and name != self.default
            try:
                bundle = open_in_service(folder)
                self.predictors[name] = open_predictor(bundle, settings, cold_on_cpu=cold)
            except BundleError as error:
                self.failures[name] = error
        if not self.predictors:
            raise BundleError(" ".join(map(str, self.failures.values())))
        for name, failure in self.failures.items():
            log.error("Model '%s' is not served: %s", name, failure)

    def get(self, name: str | None) -> Predictor:
        predictors, failures = self.predictors, self.failures
        name = choose_name(name or self.default, sorted(predictors | failures))
        if name not in predictors:
            raise failures[name].detached()
        return predictors[name]

    def refresh(self) -> None:
        """Take up what has changed on disk and then stayed the same since the call before.

        A change of version is whole once it can be seen, so that is taken up at once.
        The dictionaries are replaced and never altered, since other threads read them.
        """
        with self._refreshing:
            self._refresh()

    def _refresh(self) -> None:
        try:
            bundles = list_bundles(self._settings)
            self._warn_of_ignored_changes(bundles)
        except (NotFoundError, OSError):
            return  # A volume that has dropped out is no reason to stop serving.
        seen = {name: _stamp(folder) for name, folder in bundles.items()}
        for name in sorted(seen | self._tried):
            stamp = seen.get(name)
            whole = name in bundles and has_versions(bundles[name])
            if stamp == self._tried.get(name) or not (whole or stamp == self._last_seen.get(name)):
                continue
            if stamp is None:
                del self._tried[name]
                self._withdraw(name)
            else:
                self._tried[name] = stamp
                self._replace(name, bundles[name])
        self._last_seen = seen

    def _warn_of_ignored_changes(self, bundles: dict[str, Path]) -> None:
        for name, folder in plain_folders(self._settings).items():
            if folder == bundles.get(name, folder):
                continue
            stamp = _stamp(folder)
            if self._superseded.get(name, stamp) != stamp:
                advice = "add it with `demur models add`"
                log.warning(
                    "Model %s has versions, so its changed folder is ignored; %s.", name, advice
                )
            self._superseded[name] = stamp

    def _replace(self, name: str, folder: Path) -> None:
        old = self.predictors.get(name)
        try:
            bundle = open_in_service(folder)
            lost_policies = old and _is_calibrated(old.bundle) and not _is_calibrated(bundle)
            if lost_policies and not has_versions(folder):
                # Most likely a copy cut short, and it would refer every image.
                raise BundleError(f"{name} has no {THRESHOLDS}, unlike the model in use.")
            predictor = open_predictor(bundle, self._settings)
        except DemurError as error:
            self.failures = self.failures | {name: BundleError(str(error), code=error.code)}
            log.error(
                "Model '%s' %s: %s", name, "stays as it was" if old else "is not served", error
            )
            return
        self.predictors = self.predictors | {name: predictor}
        self.failures = _without(self.failures, name)
        log.info("Model %s (%s) is now served.", name, bundle.version)

    def _withdraw(self, name: str) -> None:
        if name in self.predictors and (name == self.default or len(self.predictors) == 1):
            log.warning("Model %s has left the store, and is served until a restart.", name)
            return
        self.predictors = _without(self.predictors, name)
        self.failures = _without(self.failures, name)
        log.info("Model %s has left the store.", name)


def _is_calibrated(bundle: Bundle) -> bool:
    return any(policy.rule != "none" for policy in bundle.policies.values())


def _without(by_name: dict[str, Held], name: str) -> dict[str, Held]:
    return {other: held for other, held in by_name.items() if other != name}
