"""The gauges of a result on the upload page."""

from dataclasses import dataclass

from demur.tasks import AnyAssessment
from demur.tasks.task import Task

NOVELTY_MEANING = "How far this image lies from those that the model learned from."


@dataclass(frozen=True)
class Gauge:
    name: str
    meaning: str
    value: float | None
    threshold: float | None = None

    @property
    def above(self) -> bool:
        return self.value is not None and self.threshold is not None and self.value > self.threshold

    @property
    def fill(self) -> float:
        """From 0 to 1, with the threshold at one half."""
        if self.value is None or self.threshold is None:
            return 0
        if self.threshold <= 0:
            return float(self.above)
        value = max(self.value, 0)
        return value / (value + self.threshold)


def checks(assessment: AnyAssessment, task: Task) -> list[Gauge]:
    """What the policy compared with a threshold. Those that referred the image come first."""
    referral, novelty = assessment.referral, assessment.novelty
    # A screening policy that decides by its band alone has a threshold that no score can pass.
    band_alone = referral.screening is not None and referral.threshold == 1
    gauges = [
        Gauge(name, score.meaning, referral.value, referral.threshold)
        for name, score in task.scores.items()
        if name == referral.score and not band_alone
    ]
    if novelty:
        gauges.append(Gauge("novelty", NOVELTY_MEANING, novelty.value, novelty.threshold))
    return sorted(gauges, key=lambda gauge: not gauge.above)


def other_scores(assessment: AnyAssessment, task: Task) -> list[Gauge]:
    """The scores that this model has and that decided nothing."""
    values = assessment.uncertainty.model_dump(exclude_none=assessment.samples == 1)
    return [
        Gauge(name, score.meaning, values[name])
        for name, score in task.scores.items()
        if name in values and name != assessment.referral.score
    ]
