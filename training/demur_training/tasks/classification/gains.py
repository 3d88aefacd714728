"""What noise, views and members each gain over one plain pass, and what they cost.

Each source is a part of the draws that the evaluation makes anyway, and the plain pass shares their
run of the trunk.
"""

import functools
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.bundles import UNCHANGED, Manifest, Pass
from demur.core.arrays import Floats, Indices
from demur.core.policy import ScoreName
from demur.core.stats import Estimate, Ranking, resample
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur_training.calibration.observations import (
    SAMPLE_COUNTS,
    Collector,
    Observations,
    sample_rows,
)
from demur_training.data.dataset import Dataset, Rows
from demur_training.tasks.classification.figures import Confidence

MOST_ROUNDS = 20
TIMED_SECONDS = 2


@dataclass(frozen=True)
class Gain:
    """One figure, for which lower is better."""

    with_draws: float
    plain: float
    # The first less the second, on the same resamples.
    difference: Estimate


def gains(
    seen: Observations, plain: Observations, score: ScoreName, clusters: Indices
) -> dict[str, Gain]:
    """Each figure with the draws and with one plain pass.

    The draws are ranked by `score`, and the plain pass by its top probability.
    """

    def resampled(observations: Observations, ranked_by: ScoreName) -> Floats:
        wrong, confidence = observations.wrong, Confidence(observations)
        ranking = Ranking(observations.summary.scores[ranked_by], wrong)
        return resample(
            clusters,
            lambda copies: [
                np.average(wrong, weights=copies),
                ranking.curve(copies).aurc(),
                confidence.ece(copies),
                np.average(confidence.log_losses, weights=copies),
            ],
        )

    ours, theirs = resampled(seen, score), resampled(plain, "least_confidence")
    return {
        name: Gain(float(ours[0, k]), float(theirs[0, k]), Estimate.of(ours[:, k] - theirs[:, k]))
        for k, name in enumerate(("error", "AURC", "ECE", "NLL"))
    }


@dataclass(frozen=True)
class SourceGain:
    passes: int
    draws: int
    # For one image, as a multiple of the plain pass's time on the same machine.
    time: float
    gains: dict[str, Gain]


@dataclass(frozen=True)
class Observed:
    """All that one run of the trunks over some images shows."""

    seen: Observations
    # The same as `seen`, and no sources, for a model with no plain pass besides its draws.
    plain: Observations
    by_source: dict[str, Observations]
    # By T, on the swept images.
    by_count: dict[int, Observations]


def list_sources(manifest: Manifest) -> dict[str, Sequence[Pass]]:
    """The passes of each source by its name, ending with all of them together."""
    passes = manifest.passes
    noisy = len(passes[0].draws) > 1 and (bool(manifest.noise) or manifest.method == "sgld")

    def name(part: Sequence[Pass]) -> str:
        counts = {"views": len({p.view for p in part}), "members": len({p.member for p in part})}
        words = [f"{count} {kind}" for kind, count in counts.items() if count > 1]
        return " + ".join(["noise", *words] if noisy else words)

    parts = (
        passes[:1],
        [each for each in passes if each.member == 0],
        [each for each in passes if each.view == UNCHANGED],
    )
    return {name(part): part for part in parts if name(part)} | {name(passes) or "draws": passes}


def observe_sources(predictor: Predictor, dataset: Dataset, rows: Rows, swept: Indices) -> Observed:
    """Observe the images under each source of draws, in one run.

    `swept` are the places in `rows` of the images on which to try fewer draws.
    """
    task, bundle, samples = predictor.task, predictor.bundle, predictor.bundle.manifest.samples
    # A table holds no plain pass to compare its draws with, and a cascade no single one.
    has_plain = predictor.has_draws and bundle.manifest.takes_images and not bundle.manifest.cascade
    *parts, (whole, _) = list_sources(bundle.manifest).items()
    numbers = {name: [draw for each in part for draw in each.draws] for name, part in parts}
    full = Collector(task, {policy.stopping for policy in bundle.policies.values()})
    plain, partial = Collector(task), {name: Collector(task) for name in numbers}
    fewer = {count: Collector(task) for count in SAMPLE_COUNTS if count < samples and len(swept)}
    is_swept, done = np.isin(np.arange(len(rows)), swept), 0
    kept: list[int] = []
    for sampled in sample_rows(predictor, dataset.pixels, rows, "Evaluating", with_plain=has_plain):
        full.add(sampled)
        if sampled.plain is not None:
            plain.add(replace(sampled, draws=sampled.plain), 1)
        for name, collector in partial.items():
            collector.add(replace(sampled, draws=sampled.draws[:, numbers[name]]), samples)
        if is_swept[done : done + len(sampled.draws)].any():
            kept += range(done, done + len(sampled.draws))
            for count, collector in fewer.items():
                collector.add(sampled, count)
        done += len(sampled.draws)

    labels, tags = dataset.labels[rows], dataset.parts[rows]
    seen = full.observations(labels, tags)
    by_source = {name: each.observations(labels, tags) for name, each in partial.items()}
    by_count = {
        n: each.observations(labels[kept], tags[kept]).take(is_swept[kept])
        for n, each in fewer.items()
    }
    if len(swept) and predictor.has_draws:
        by_count[samples] = seen.take(swept)
    if not has_plain:
        return Observed(seen, seen, {}, by_count)
    return Observed(seen, plain.observations(labels, tags), by_source | {whole: seen}, by_count)


def source_gains(
    predictor: Predictor, observed: Observed, image: Pixels, clusters: Indices
) -> dict[str, SourceGain]:
    if not observed.by_source:
        return {}
    score, source = predictor.bundle.policy(None)[1].score, predictor.source

    def draw(passes: Sequence[Pass]) -> None:
        batch = source.begin(image[None])
        for each in passes:
            batch.draw(np.arange(1), each.draws.start, each.draws.stop)

    sources = list_sources(predictor.bundle.manifest)
    runs = [functools.partial(draw, passes) for passes in sources.values()]
    plain_time, *times = _least_seconds([lambda: source.begin(image[None]).plain(), *runs])
    return {
        name: SourceGain(
            passes=len(passes),
            draws=sum(len(each.draws) for each in passes),
            time=seconds / plain_time,
            gains=gains(observed.by_source[name], observed.plain, score, clusters),
        )
        for (name, passes), seconds in zip(sources.items(), times, strict=True)
    }


def _least_seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    """The best time of each function.

    They take turns, so that a busy spell of the machine slows them all.
    """
    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS and (len(rounds) < 2 or np.sum(rounds) < TIMED_SECONDS):
        rounds.append([timeit.timeit(run, number=1) for run in runs])
    return [min(times) for times in zip(*rounds, strict=True)]
