"""The figures that a report has whatever its task: what each policy did, and each score's merit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundles import Bundle
from demur.core.arrays import Flags
from demur.core.costs import Prices
from demur.core.stats import FEWEST_IMAGES, Ranking
from demur.models.predictor import Predictor
from demur.tasks import TaskName
from demur_training.calibration.costs import Priced
from demur_training.calibration.observations import Observations
from demur_training.data import Dataset, Split, dealing
from demur_training.data.dataset import Rows
from demur_training.data.history import History
from demur_training.reports.outcomes import PolicyOutcome, policy_outcome
from demur_training.reports.selection import Selection, TradeOff, compare_scores, trade_off

# Columns of `predictions.csv` by name, each with one text or number an image.
Columns = dict[str, Any]
# Of the noise that a report's sweep adds to pixels in [0, 1]. These are Murray's levels.
NOISE_VARIANCES = (0.01, 0.02, 0.03, 0.04, 0.05, 0.25, 0.5)
NO_TEST = (
    "There is no test split, so these are the images that certified the policies. They measure "
    "the model fairly, since it did not learn from them. But they are no check of its promises, "
    "and the error among those accepted is a little low."
)


@dataclass(frozen=True)
class TaskPage:
    """A task's part of `report.html`."""

    # A folder with `model_report.html`, which has the macros `model_report` and `task_comparison`.
    templates: Path
    # What those templates may call, as `task.NAME`.
    functions: tuple[Callable[..., str], ...]


@dataclass(frozen=True)
class Metrics(ABC):
    """The content of `metrics.json`. Each task adds its own figures."""

    model: str
    version: str
    task: TaskName
    samples: int
    classes: tuple[str, ...]
    images: int
    wrong_means: str
    # The share of answers that are not wrong.
    accuracy: float
    notes: list[str]
    default_policy: str
    policies: dict[str, PolicyOutcome]
    prices: Prices | None
    selection: dict[str, Selection]

    @property
    def default(self) -> PolicyOutcome:
        return self.policies[self.default_policy]

    @property
    @abstractmethod
    def page(self) -> TaskPage: ...

    @property
    @abstractmethod
    def overall(self) -> dict[str, str]:
        """The main figures with nothing referred, by name, the first being the headline."""

    @property
    def remarks(self) -> list[str]:
        """Findings for the terminal, besides the promises."""
        return []


@dataclass(frozen=True)
class Evaluation:
    bundle: Bundle
    metrics: Metrics
    files: list[str]
    seen: Observations
    # Images with the same number are of one group, or duplicates.
    clusters: Rows
    # One image of each such number.
    independent: Flags
    # The task's own columns of `predictions.csv`: before `correct`, after it, and at the end.
    columns: tuple[Columns, Columns, Columns]
    # By title. What an exhibit holds is up to the task's template.
    galleries: Mapping[str, list[Any]]

    @property
    def trade_off(self) -> TradeOff:
        served = self.seen.decide(self.bundle.policy(None)[1])
        return trade_off(served, self.seen.judge(served.predicted))

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        seen: Observations,
        metrics: Metrics,
        columns: tuple[Columns, Columns, Columns],
        galleries: Mapping[str, list[Any]],
    ) -> "Evaluation":
        files = [dataset.name(row) for row in rows.tolist()]
        clusters, independent = dataset.clusters[rows], independent_rows(dataset, rows)
        return cls(
            predictor.bundle, metrics, files, seen, clusters, independent, columns, galleries
        )


def rank_scores(predictor: Predictor, seen: Observations) -> dict[str, Ranking]:
    return {name: Ranking(seen.summary.scores[name], seen.wrong) for name in predictor.scores}


def independent_rows(dataset: Dataset, rows: Rows) -> Flags:
    """Flags that keep one of `rows` from each group or set of duplicates."""
    return np.isin(rows, dealing.independent(dataset, rows))


def common_figures(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    seen: Observations,
    baseline: tuple[str, Ranking] | None = None,
    notes: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """The fields of `Metrics`. Scores are compared with `baseline`, or else the deciding one.

    `notes` are the task's own, each with whether it holds.
    """
    bundle, independent = predictor.bundle, independent_rows(dataset, rows)
    rankings = rank_scores(predictor, seen) | dict([baseline] if baseline else [])
    against = baseline[0] if baseline else bundle.policy(None)[1].score
    conditions = {**_notes(bundle, dataset, seen, int(independent.sum())), **(notes or {})}
    certifying = bool(History.of(bundle).touches(dataset, Split.CALIBRATION)[rows].all())
    conditions[NO_TEST] = certifying
    priced = Priced(seen, bundle.prices) if bundle.prices else None
    return {
        "model": bundle.name,
        "version": bundle.version,
        "task": bundle.manifest.task,
        "samples": bundle.manifest.samples,
        "classes": predictor.classes,
        "images": len(rows),
        "wrong_means": predictor.task.wrong_means,
        "accuracy": float((~seen.wrong).mean()),
        "notes": [note for note, holds in conditions.items() if holds],
        "default_policy": bundle.default_policy,
        "policies": {
            name: policy_outcome(
                policy, seen, independent, bundle.manifest.samples, priced, certifying
            )
            for name, policy in bundle.policies.items()
        },
        "prices": bundle.prices,
        "selection": compare_scores(rankings, dataset.clusters[rows], against),
    }


def _notes(
    bundle: Bundle, dataset: Dataset, seen: Observations, independent: int
) -> dict[str, object]:
    return {
        "Each study counts as one image here, and has the name of its first.": (
            dataset.source.studies
        ),
        "These are reviewed cases, picked for being hard, so the figures understate the model "
        "and do not test its promises.": dataset.source.biased,
        f"There are only {independent} independent images: too few for intervals, or to trust "
        "any figure here.": independent < FEWEST_IMAGES,
        "No prediction was wrong, so nothing shows how well the scores find errors.": (
            not seen.wrong.any()
        ),
        "Every prediction was wrong. Check that the labels mean what the model's answers do.": (
            seen.wrong.all()
        ),
        f"Promises are judged on one image from each group or set of duplicates: {independent:,} "
        f"of {len(seen):,}.": independent < len(seen),
        "The model gives one answer an image, so the scores that compare draws do not exist.": (
            bundle.manifest.samples == 1
        ),
        "The model has no noise, so its draws are equal and it cannot be served.": (
            bundle.manifest.draws == "masks"
            and not bundle.manifest.noise
            and len(bundle.manifest.passes) == 1
        ),
    }
