"""What noise, views and members each gain over one plain pass, and what they cost.

Each source is a part of the draws that the evaluation makes anyway, so it needs no pass of its own.
"""

import timeit
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.bundles import UNCHANGED, Manifest, Pass
from demur.images import Pixels
from demur.offline import Predictor, summarise
from demur.schemas import Indices, Stopping
from demur_training.calibration.observations import Collector, Observations, sample_rows
from demur_training.datasets.dataset import Dataset, Rows
from demur_training.evaluation.gain import Gain, gains

TIMINGS = 5


@dataclass(frozen=True)
class SourceGain:
    passes: int
    draws: int
    # For one image, as a multiple of the plain pass's time on the same machine.
    time: float
    gains: dict[str, Gain]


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


def observe_sources(
    predictor: Predictor, dataset: Dataset, rows: Rows, stoppings: Iterable[Stopping | None]
) -> dict[str, Observations]:
    """By source. The last has every draw, and can replay `stoppings`."""
    task, sources = predictor.task, list_sources(predictor.bundle.manifest)
    *parts, whole = sources
    collectors = {name: Collector(task) for name in parts} | {whole: Collector(task, stoppings)}
    for sampled in sample_rows(predictor, dataset.pixels, rows, "Evaluating"):
        for name in parts:
            draws = sampled.draws[:, [draw for each in sources[name] for draw in each.draws]]
            collectors[name].add(replace(sampled, summary=summarise(task, draws)))
        collectors[whole].add(sampled)
    return {name: each.observations(dataset.labels[rows]) for name, each in collectors.items()}


def source_gains(
    predictor: Predictor,
    by_source: Mapping[str, Observations],
    plain_predictor: Predictor,
    plain: Observations,
    image: Pixels,
    clusters: Indices,
) -> dict[str, SourceGain]:
    score = predictor.bundle.policy(None)[1].score
    plain_time = _seconds(plain_predictor, image, [range(1)])
    return {
        name: SourceGain(
            passes=len(passes),
            draws=sum(len(each.draws) for each in passes),
            time=_seconds(predictor, image, [each.draws for each in passes]) / plain_time,
            gains=gains(by_source[name], plain, score, clusters),
        )
        for name, passes in list_sources(predictor.bundle.manifest).items()
    }


def _seconds(predictor: Predictor, image: Pixels, runs: Sequence[range]) -> float:
    def draw() -> None:
        batch = predictor.source.begin(image[None])
        for run in runs:
            batch.draw(np.arange(1), run.start, run.stop)

    return min(timeit.repeat(draw, repeat=TIMINGS, number=1))
