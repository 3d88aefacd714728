"""Keeping only the models in use in memory. The others are loaded when an image comes for them."""

import ctypes
import logging
import sys
import threading
import time
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import psutil

from demur.core.errors import BundleError, DemurError
from demur.images import Pixels
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur.runtime.draws.source import Batch, DrawSource
from demur.runtime.gpu_thread import on_gpu_thread
from demur.runtime.session import CUDA, OutOfMemoryError

log = logging.getLogger("demur")


def memory_in_use() -> int:
    """Measured, since what a model's runs need can be twenty times the size of its files."""
    # glibc keeps freed memory for itself until it is asked.
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
    return int(psutil.Process().memory_info().rss)


class MemoryBudget:
    def __init__(self, megabytes: float) -> None:
        self._limit = megabytes * 1e6
        self._sources = WeakSet["OnDemandSource"]()
        self._lock = threading.Lock()

    def add(self, source: "OnDemandSource") -> None:
        with self._lock:
            self._sources.add(source)

    def make_room(self, *, all_of_it: bool = False) -> None:
        """Unload idle models, the longest unused first, while the process is over its budget."""
        with self._lock:
            for source in sorted(self._sources, key=lambda source: source.last_used):
                if source.is_spare and (all_of_it or memory_in_use() > self._limit):
                    source.unload()
                    log.info("Model %s is unloaded to make room.", source.name)
            memory_in_use()


class OnDemandSource:
    """Stands in for the source of a model that has been checked, and loads it again when needed."""

    def __init__(self, checked: Predictor, budget: MemoryBudget, *, loaded: bool) -> None:
        source, self.name = checked.source, checked.name
        self.count, self.independent = source.count, source.independent
        self.provider, self.warmed_sizes = source.provider, source.warmed_sizes
        self.batch_size = source.batch_size
        self._bundle, self._budget = checked.bundle, budget
        # It stays on the device that `/v1/models` names.
        device = "cuda" if source.provider == CUDA else "cpu"
        self._settings = checked.settings.model_copy(update={"device": device})
        self._source = source if loaded else None
        self._loading = threading.Lock()
        # The `draw` of each batch that is still running.
        self._running = WeakSet[Any]()
        self.last_used = time.monotonic()
        # Set for a model that must stay once it is loaded.
        self.pinned = False
        self.failure: BundleError | None = None
        budget.add(self)

    @property
    def is_loaded(self) -> bool:
        return self._source is not None

    @property
    def is_spare(self) -> bool:
        return self.is_loaded and not (self.pinned or self._running)

    def unload(self) -> None:
        self._source = None
        if self.provider == CUDA:
            on_gpu_thread(lambda: None)  # It is freed there, and must be before memory is measured.

    def begin(self, pixels: Pixels) -> Batch:
        def draw(*arguments: Any) -> Any:
            return batch.draw(*arguments)

        self._running.add(draw)
        self.last_used = time.monotonic()
        batch = self._loaded().begin(pixels)
        return replace(batch, draw=draw)

    def take_less(self) -> bool:
        source = self._source
        if source is None:
            return False
        shrunk = source.take_less()
        self.batch_size = source.batch_size
        return shrunk

    def _loaded(self) -> DrawSource:
        with self._loading:
            source = self._source
            if source is None:
                self._budget.make_room()
                self._source = source = self._load()
                self.batch_size = source.batch_size
                self._budget.make_room()
            return source

    def _load(self) -> DrawSource:
        try:
            try:
                source = open_predictor(self._bundle, self._settings).source
            except OutOfMemoryError:
                # A GPU can be full while the process is within its budget.
                self._budget.make_room(all_of_it=True)
                source = open_predictor(self._bundle, self._settings).source
        except DemurError as error:
            message = f"Model '{self.name}' was not in memory, and cannot be loaded: {error}"
            self.failure = BundleError(message, code=error.code)
            log.error("%s", message)
            raise self.failure.detached() from error
        self.failure = None
        log.info("Model %s (%s) is loaded.", self.name, self._bundle.version)
        return source
