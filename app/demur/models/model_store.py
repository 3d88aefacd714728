"""The models that a running service holds, kept in step with the store on disk."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import THRESHOLDS
from demur.core.errors import BundleError, DemurError, NotFoundError
from demur.core.files import remove_abandoned_drafts
from demur.core.settings import Settings
from demur.models.discovery import (
    VERSIONS,
    choose_name,
    default_name,
    home_of,
    is_shipped,
    list_bundles,
    plain_folders,
)
from demur.models.loading import open_predictor
from demur.models.on_demand import MemoryBudget, OnDemandSource
from demur.models.predictor import Predictor
from demur.models.version_record import (
    Record,
    folder_in_service,
    has_versions,
    open_in_service,
)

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

    Each is checked when it arrives, but only the default stays in memory before it is asked for.
    A name in both `predictors` and `failures` has a damaged replacement, and serves as before.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._refreshing = threading.Lock()
        self.predictors: dict[str, Predictor] = {}
        self._refused: dict[str, BundleError] = {}
        self._budget = MemoryBudget(settings.memory_mb)
        bundles = list_bundles(settings)
        if settings.default_model:
            choose_name(settings.default_model, list(bundles))
        # Fixed from here on, so that adding a model cannot break requests that name none.
        self.default = default_name(list(bundles), settings)
        self._tried = {name: _stamp(folder) for name, folder in bundles.items()}
        self._last_seen = dict(self._tried)
        self._superseded: dict[str, Stamp] = {}
        # Of each name that has versions: the most that was seen of them.
        self.records: dict[str, Record] = {}
        self._missing: dict[str, BundleError] = {}
        self._follow_lineages(bundles)
        for name, folder in bundles.items():
            # A retraining that was killed may have left copies of cases there.
            remove_abandoned_drafts(home_of(name, settings))
            # Few ask for the other shipped models, so nobody waits at the start for their checks.
            cold = is_shipped(settings) and name != self.default
            try:
                self.predictors[name] = self._check(name, open_in_service(folder), cold=cold)
            except BundleError as error:
                self._refused[name] = BundleError(str(error), code=error.code)
            self._budget.make_room()
        if not self.predictors:
            raise BundleError(" ".join(map(str, self.failures.values())))
        for name, failure in self.failures.items():
            log.error("Model '%s' is not served: %s", name, failure)

    def _check(self, name: str, bundle: Bundle, *, cold: bool = False) -> Predictor:
        predictor = open_predictor(bundle, self._settings, cold_on_cpu=cold)
        old, is_default = self.predictors.get(name), name == self.default
        loaded = is_default or (old is not None and _source_of(old).is_loaded)
        predictor.source = OnDemandSource(predictor, self._budget, loaded=loaded)
        predictor.source.pinned = is_default
        return predictor

    @property
    def loaded(self) -> list[str]:
        """The models that are in memory."""
        return [name for name, each in self.predictors.items() if _source_of(each).is_loaded]

    @property
    def failures(self) -> dict[str, BundleError]:
        at_loading = {name: _source_of(each).failure for name, each in self.predictors.items()}
        failed = {name: failure for name, failure in at_loading.items() if failure}
        return failed | self._refused | self._missing

    def get(self, name: str | None) -> Predictor:
        predictors, failures = self.predictors, self._refused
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
        self._follow_lineages(bundles)
        seen = {name: _stamp(folder) for name, folder in bundles.items()}
        for name in sorted((seen | self._tried).keys() - self._missing.keys()):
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
            self._budget.make_room()
        self._last_seen = seen

    def _follow_lineages(self, bundles: dict[str, Path]) -> None:
        """A model whose versions have gone serves on, and does not go back to an earlier one."""
        records, missing = dict(self.records), {}
        for name in sorted(bundles.keys() | records.keys()):
            try:
                is_versioned = name in bundles and has_versions(bundles[name])
                found = Record.read(bundles[name]) if is_versioned else None
            except BundleError:
                continue  # Opening the model reports a damaged record.
            lineage = found.lineage if found else None
            if name in records and not records[name].lineage.is_continued_by(lineage):
                message = f"The versions of '{name}' are missing, so it stays as it was."
                missing[name] = BundleError(message, code="versions_missing")
                if name not in self._missing:
                    log.error("%s", message)
            elif found is not None:
                records[name] = found
        for name in missing.keys() & self.predictors.keys():
            _source_of(self.predictors[name]).pinned = True
        self.records, self._missing = records, missing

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
            predictor = self._check(name, bundle)
        except DemurError as error:
            self._refused = self._refused | {name: BundleError(str(error), code=error.code)}
            if old:
                _source_of(old).pinned = True  # Its own files may be gone.
            log.error(
                "Model '%s' %s: %s", name, "stays as it was" if old else "is not served", error
            )
            return
        self.predictors = self.predictors | {name: predictor}
        self._refused = _without(self._refused, name)
        log.info("Model %s (%s) is now served.", name, bundle.version)

    def _withdraw(self, name: str) -> None:
        if name in self.predictors and (name == self.default or len(self.predictors) == 1):
            log.warning("Model %s has left the store, and is served until a restart.", name)
            _source_of(self.predictors[name]).pinned = True
            return
        self.predictors = _without(self.predictors, name)
        self._refused = _without(self._refused, name)
        log.info("Model %s has left the store.", name)


def _source_of(predictor: Predictor) -> OnDemandSource:
    return cast(OnDemandSource, predictor.source)


def _is_calibrated(bundle: Bundle) -> bool:
    return any(policy.rule != "none" for policy in bundle.policies.values())


def _without(by_name: dict[str, Held], name: str) -> dict[str, Held]:
    return {other: held for other, held in by_name.items() if other != name}
