"""Assessing many files with Ray Data. Every node must see the files and the bundle."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from demur.bundles.bundle import Bundle
from demur.core.errors import BundleError, DemurError, OptionError, ServiceError
from demur.core.settings import Settings
from demur.models.bulk import Outcomes, assess_files
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur.tasks import REPLIES, AnyAssessment

FILES_PER_BLOCK = 256
# A block's replies are all in memory at once.
FILES_PER_BLOCK_WITH_PICTURES = 8


@dataclass(frozen=True)
class Job:
    folder: Path
    policy_versions: dict[str, str]
    settings: Settings
    policy: str | None
    samples: int | None
    include: tuple[str, ...] = ()
    part: str = ""


class _Worker:
    def __init__(self, job: Job) -> None:
        self._job = job

    @cached_property
    def _predictor(self) -> Predictor:
        """Loaded on first use, because Ray retries a constructor that fails."""
        bundle = Bundle.open(self._job.folder)
        if bundle.policy_versions != self._job.policy_versions:
            raise BundleError(f"A node has another model or policy at {bundle.folder}.")
        threads = self._job.settings.threads or 1
        return open_predictor(bundle, self._job.settings.model_copy(update={"threads": threads}))

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        files = [Path(json.loads(name)) for name in block["item"]]
        job = self._job
        outcomes = assess_files(
            self._predictor, files, job.policy, job.samples, job.include, job.part
        )
        return {"outcome": np.array([_to_json(outcome) for _, outcome in outcomes], object)}


@contextmanager
def connected(address: str) -> Iterator[None]:
    # Ray prints notices at any time, and they must not land among the results.
    with redirect_stdout(sys.stderr):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError, RayError) as error:
            raise OptionError(f"Cannot join Ray at {address}: {_cause(error)}") from error
        try:
            yield
        finally:
            ray.shutdown()


def assess(job: Job, files: Iterator[Path], gpus: float) -> Outcomes:
    """Yield each file with its assessment or error, in order."""
    from ray import data

    context = data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    names, here = [os.fspath(file) for file in files], Path.cwd()
    size = FILES_PER_BLOCK_WITH_PICTURES if job.include else FILES_PER_BLOCK
    blocks, cores = math.ceil(len(names) / size), job.settings.threads or 1
    resources = ray.cluster_resources()
    if gpus and not resources.get("GPU"):
        raise OptionError("The Ray cluster has no GPU; leave out --ray-gpus.")
    if cores > resources.get("CPU", 0) and job.settings.threads:
        raise OptionError(f"The Ray cluster has fewer than DEMUR_THREADS={cores} CPUs.")
    # As JSON, since Arrow cannot hold a name that is not valid UTF-8.
    items = [json.dumps(os.fspath(here / name)) for name in names]
    scored = data.from_items(items, override_num_blocks=blocks).map_batches(
        _Worker,
        fn_constructor_args=(job,),
        batch_size=size,
        compute=data.ActorPoolStrategy(min_size=1, max_size=blocks),
        num_cpus=cores,
        num_gpus=gpus,
    )
    try:
        for name, row in zip(names, scored.iter_rows(), strict=True):
            yield Path(name), _from_json(row["outcome"])
    except (RayError, DemurError) as error:
        raise ServiceError(f"A Ray worker failed: {_cause(error)}") from error


def _to_json(outcome: AnyAssessment | DemurError) -> str:
    if isinstance(outcome, DemurError):
        return json.dumps([outcome.code, str(outcome)])
    return outcome.model_dump_json()


def _from_json(text: str) -> AnyAssessment | DemurError:
    if text.startswith("["):
        code, message = json.loads(text)
        return DemurError(message, code=code)
    return REPLIES.validate_json(text)


def _cause(error: BaseException) -> str:
    """Pick Demur's own error, or else the last line, from the traceback in Ray's message."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    own = [line.partition(": ")[2] for line in lines if line.startswith("demur.core.errors.")]
    return (own or lines)[-1]
