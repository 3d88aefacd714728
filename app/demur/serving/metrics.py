"""What each process counts as it works. Workers add theirs up through files in one folder."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, multiprocess

from demur.tasks import AnyAssessment

# prometheus-client reads it when it is imported.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

Stage = Literal["upload", "decode", "model", "store"]


class Metrics:
    def __init__(self) -> None:
        # Set where one address leads to several processes that share no folder.
        self.replica: str | None = None
        self._registry = CollectorRegistry()
        self._requests = self._counter(
            "requests", "Requests answered.", "method", "route", "status"
        )
        self._images = self._counter("images", "Images assessed.", "model", "policy", "decision")
        self._referrals = self._counter(
            "referrals", "Reasons to refer.", "model", "policy", "reason"
        )
        self._request_seconds = self._histogram("request_seconds", "Time to answer.", "route")
        self._stage_seconds = self._histogram(
            "stage_seconds", "Time in a stage, waits too.", "stage"
        )
        self._batch_seconds = self._histogram(
            "batch_seconds", "The engine's time a batch.", "model"
        )
        self._batch_images = self._histogram(
            "batch_images", "Images in a batch.", "model", buckets=(1, 2, 4, 8, 16, 32, 64, 128)
        )
        self.backlog_images = self._gauge("backlog_images", "Images that wait or run.")
        self.backlog_bytes = self._gauge("backlog_bytes", "Memory reserved for them.")

    def answered(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method, route, status).inc()
        self._request_seconds(route).observe(seconds)

    def stage(self, name: Stage, started: float) -> float:
        """Record a stage that ends now, and return the time."""
        now = time.perf_counter()
        self._stage_seconds(name).observe(now - started)
        return now

    def ran_batch(self, model: str, images: int, started: float) -> None:
        self._batch_seconds(model).observe(time.perf_counter() - started)
        self._batch_images(model).observe(images)

    def assessed(self, assessment: AnyAssessment) -> None:
        model, referral = assessment.model.name, assessment.referral
        self._images(model, referral.policy, "refer" if referral.refer else "accept").inc()
        for reason in referral.reasons:
            self._referrals(model, referral.policy, reason).inc()

    def collect(self) -> Iterable[Metric]:
        folder = os.environ.get(SHARED_FOLDER)
        if folder:
            _forget_dead_workers(folder)
            return list(multiprocess.MultiProcessCollector(None, folder).collect())
        return [_without_created_series(family) for family in self._registry.collect()]

    # Finding a series by its labels costs more than counting, so each is found once.
    def _counter(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        counter = Counter(f"demur_{name}", meaning, labels, registry=self._registry)
        return functools.cache(counter.labels)

    def _histogram(
        self, name: str, meaning: str, label: str, buckets: Sequence[float] = SECONDS
    ) -> Callable[[str], Histogram]:
        histogram = Histogram(
            f"demur_{name}", meaning, [label], registry=self._registry, buckets=buckets
        )
        return functools.cache(histogram.labels)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"demur_{name}", meaning, registry=self._registry, multiprocess_mode="livesum")


def _without_created_series(family: Metric) -> Metric:
    """Several workers give no `_created` series, so a single process leaves them out too."""
    family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
    return family


def _forget_dead_workers(folder: str) -> None:
    """Remove the gauges of workers that have died. Their counters stay."""
    if os.name != "posix":
        return  # On Windows, signal 0 would interrupt the process.
    for file in Path(folder).glob("gauge_livesum_*.db"):
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
