"""The report on findings: how well each is found, and how often each slips through."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.core.arrays import Indices
from demur.core.labels import in_a_cell
from demur.core.stats import Estimate, resample
from demur.images import data_url
from demur.models.predictor import Predictor
from demur.tables import as_text
from demur.tasks.multilabel import ABSENT, PRESENT, UNKNOWN, Multilabel
from demur_training.calibration.observations import observe
from demur_training.calibration.promises import share
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.reports.metrics import Columns, Evaluation, Metrics, TaskPage, common_figures
from demur_training.reports.plots import (
    COLOURS,
    WORST_IMAGES,
    as_image,
    legend,
    new_panels,
    small_picture,
)
from demur_training.tasks.multilabel.ranking import FindingRanking, mean_of_defined, rank_findings

RECALLS = np.arange(1, 101) / 100


@dataclass(frozen=True)
class FindingFigures:
    """Images of which the finding is unknown are in none of these."""

    images: int
    unknown: int
    cut: float
    average_precision: Estimate
    auroc: float | None
    # At the cut, with nothing referred.
    sensitivity: float | None
    precision: float | None
    # Under the default policy: accepted without it though it is there, and with it though not.
    missed: int
    false_alarms: int
    # At each of RECALLS. Empty if no image has the finding.
    precisions: list[float]


@dataclass(frozen=True)
class FindingExhibit:
    name: str
    picture: str
    truth: str
    answer: str
    referred: bool


@dataclass(frozen=True)
class FindingMetrics(Metrics):
    # Over the findings that some image has.
    mean_average_precision: Estimate
    findings: dict[str, FindingFigures]

    @property
    def page(self) -> TaskPage:
        return TaskPage(Path(__file__).with_name("templates"), (precision_against_recall,))

    @property
    def overall(self) -> dict[str, str]:
        mean = self.mean_average_precision.value
        return {
            "mean average precision": "n/a" if mean is None else f"{mean:.3f}",
            "all findings right": f"{self.accuracy:.2%}",
        }

    @property
    def remarks(self) -> list[str]:
        missed = {name: found for name, found in self.findings.items() if found.missed}
        if not missed:
            return []
        name = max(missed, key=lambda name: missed[name].missed / missed[name].images)
        found = missed[name]
        return [
            f"The finding most often missed is '{name}': {found.missed:,} of the {found.images:,} "
            f"images with it ({found.missed / found.images:.1%}) are accepted without it."
        ]


def measure_findings(
    predictor: Predictor, dataset: Dataset, rows: Rows, show_images: bool
) -> Evaluation:
    task, policy = predictor.task, predictor.bundle.policy(None)[1]
    assert isinstance(task, Multilabel)
    stoppings = {each.stopping for each in predictor.bundle.policies.values()}
    seen = observe(predictor, dataset, rows, "Evaluating", stoppings=stoppings)
    served, mean = seen.decide(policy), seen.summary.mean
    marks, said = task.marks_of(seen.labels), task.marks_of(served.predicted) == PRESENT
    present, absent, accepted = marks == PRESENT, marks == ABSENT, ~served.referred
    rankings = rank_findings(mean, marks)

    def precisions(copies: Indices) -> list[float]:
        each = [ranking.average_precision(copies) for ranking in rankings]
        return [mean_of_defined(each), *each]

    overall, *by_finding = map(Estimate.of, resample(dataset.clusters[rows], precisions).T)
    hits, alarms = said & present, said & absent
    findings = {
        name: FindingFigures(
            images=int(present[:, k].sum()),
            unknown=int((marks[:, k] == UNKNOWN).sum()),
            cut=float(task.cuts[k]),
            average_precision=by_finding[k],
            auroc=rankings[k].auroc(),
            sensitivity=share(hits[:, k].sum(), present[:, k].sum()),
            precision=share(hits[:, k].sum(), hits[:, k].sum() + alarms[:, k].sum()),
            missed=int((accepted & present[:, k] & ~said[:, k]).sum()),
            false_alarms=int((accepted & alarms[:, k]).sum()),
            precisions=_at_recalls(rankings[k]),
        )
        for k, name in enumerate(task.classes)
    }
    lacking, partly_known = (~present.any(axis=0)).sum(), (marks == UNKNOWN).any(axis=1).sum()
    notes = {
        f"{lacking} of the findings have no image here.": lacking,
        f"{partly_known:,} images have unknown findings, and so count as wrong.": partly_known,
    }
    metrics = FindingMetrics(
        **common_figures(predictor, dataset, rows, seen, notes=notes),
        mean_average_precision=overall,
        findings=findings,
    )
    names = np.array(task.classes, dtype=object)
    truths, answers = ([in_a_cell(names[row]) for row in flags] for flags in (present, said))
    texts: Columns = {"labels": [*map(as_text, truths)], "prediction": [*map(as_text, answers)]}
    if partly_known:
        texts["unknown"] = [as_text("|".join(names[row])) for row in marks == UNKNOWN]
    by_class: Columns = {f"p_{name}": mean[:, k] for k, name in enumerate(task.classes)}

    def exhibit(index: int) -> FindingExhibit:
        picture = data_url(np.asarray(small_picture(dataset.pixels[rows[index]])), "JPEG")
        name, referred = dataset.name(rows[index]), not accepted[index]
        return FindingExhibit(name, picture, truths[index], answers[index], referred)

    shown = {}
    if show_images and predictor.bundle.manifest.takes_images:
        mistaken = np.flatnonzero((alarms | (present & ~said)).any(axis=1))
        surest = mistaken[np.argsort(served.values[mistaken], kind="stable")[:WORST_IMAGES]]
        shown = {"surest": [exhibit(index) for index in surest]}
    return Evaluation.of(predictor, dataset, rows, seen, metrics, (texts, {}, by_class), shown)


def _at_recalls(ranking: FindingRanking) -> list[float]:
    precision, recall = ranking.precision_and_recall()
    return list(precision[np.searchsorted(recall, RECALLS)].tolist()) if len(recall) else []


@as_image
def precision_against_recall(findings: Mapping[str, FindingFigures]) -> Figure:
    """For the most common findings, as many as there are colours."""
    figure, (axes,) = new_panels(1, 1, 4.2)
    common = sorted(findings, key=lambda name: -findings[name].images)[: len(COLOURS)]
    names = [name for name in findings if name in common and findings[name].images]
    for name in names:
        axes.plot(RECALLS, findings[name].precisions)
    axes.set(xlabel="Found, of the images with it", ylabel="Right, of those said to have it")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, axes.lines, names)
    return figure
