"""The three places where `demur predict` can have its files assessed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from demur.core.bundles.bundle import Bundle
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur.models.bulk import FILES_A_BATCH, Outcomes, assess_files
from demur.models.discovery import find_bundle
from demur.models.loading import open_predictor
from demur.runtime.inputs import input_of

# Their replies are all in memory at once.
FILES_A_BATCH_WITH_PICTURES = 4


@dataclass(frozen=True)
class Scorer:
    task: str
    classes: tuple[str, ...]
    # Takes the files, and the extras to include in their replies.
    assess: Callable[[Iterator[Path], tuple[str, ...]], Outcomes]


def _find_image_model(model: str | None, settings: Settings) -> Bundle:
    bundle = find_bundle(model, settings)
    input_of(bundle).check_kind(has_scores=False)
    return bundle


@contextmanager
def locally(
    settings: Settings, model: str | None, policy: str | None, samples: int | None
) -> Iterator[Scorer]:
    predictor = open_predictor(_find_image_model(model, settings), settings)
    predictor.check_options(policy, samples)
    yield Scorer(
        predictor.bundle.manifest.task,
        predictor.classes,
        lambda files, include: assess_files(predictor, files, policy, samples, include),
    )


@contextmanager
def by_service(
    url: str, model: str | None, policy: str | None, samples: int | None, *, queue: bool
) -> Iterator[Scorer]:
    from demur.client import Client

    def assess(files: Iterator[Path], include: tuple[str, ...]) -> Outcomes:
        size = FILES_A_BATCH_WITH_PICTURES if include else FILES_A_BATCH
        while batch := list(islice(files, size)):
            outcomes = client.predict_many(
                batch, model=model, policy=policy, samples=samples, include=include, queue=queue
            )
            yield from zip(batch, outcomes, strict=True)

    # The key is no flag, because other users of the machine can read a command line.
    with Client(url, os.environ.get("DEMUR_API_KEY")) as client:
        yield Scorer(client.task(model), client.classes(model), assess)


@contextmanager
def on_ray(
    address: str,
    settings: Settings,
    model: str | None,
    policy: str | None,
    samples: int | None,
    gpus: float,
) -> Iterator[Scorer]:
    if find_spec("ray") is None:
        raise OptionError(
            "--ray needs Demur's 'ray' extra: run pip install \".[ray]\" in its checkout.",
            code="missing_extra",
        )
    from demur.cluster import scoring

    # Loaded here once, so that a bad bundle or option is one clear line before any worker starts.
    bundle = _find_image_model(model, settings)
    on_cpu = settings.model_copy(update={"device": "cpu"})
    open_predictor(bundle, on_cpu).check_options(policy, samples)
    job = scoring.Job(bundle.folder.absolute(), bundle.policy_versions, settings, policy, samples)
    with scoring.connected(address):
        yield Scorer(
            bundle.manifest.task,
            bundle.manifest.classes,
            lambda files, include: scoring.assess(replace(job, include=include), files, gpus),
        )
