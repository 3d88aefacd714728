"""What the queue sorts and filters cases by.

Any reply can be ranked by its deciding score. One that has class probabilities gives more to go on.
"""

from functools import singledispatch

from demur.core.schemas.assessment import Assessment, Referral
from demur.core.schemas.cases import Answer
from demur.core.schemas.regression import RegressionAssessment
from demur.core.schemas.replies import AnyAssessment


@singledispatch
def predicted_class(assessment: AnyAssessment) -> str:
    """Empty if there is none."""
    return ""


@singledispatch
def doubt_of(assessment: AnyAssessment) -> float:
    """From 0 to 1, with the threshold at 0.5, to order cases across policies."""
    score = assessment.referral.value or 0
    return _rescaled(assessment.referral, without_threshold=score / (score + 1))


@singledispatch
def worth_of(assessment: AnyAssessment) -> float:
    """How much a verdict would teach, from 0 to 1."""
    return doubt_of(assessment)


@singledispatch
def second_probability(assessment: AnyAssessment) -> float | None:
    """That of the second class, for a model with two."""
    return None


@singledispatch
def covers(assessment: AnyAssessment, truth: Answer) -> bool | None:
    """Whether its prediction set or interval holds the truth. None if it has neither."""
    return None


def _rescaled(referral: Referral, without_threshold: float) -> float:
    if referral.value is None or "unfamiliar" in referral.reasons:
        return 1
    if referral.threshold is None or referral.threshold <= 0:
        return without_threshold
    return referral.value / (referral.value + referral.threshold)


@predicted_class.register
def _likeliest(assessment: Assessment) -> str:
    return "" if assessment.prediction.probability is None else assessment.prediction.label


@doubt_of.register
def _doubt_of_class(assessment: Assessment) -> float:
    probability = assessment.prediction.probability
    return 1 if probability is None else _rescaled(assessment.referral, 1 - probability)


@worth_of.register
def _one_minus_lead(assessment: Assessment) -> float:
    """Images between two classes teach the most."""
    first, second = assessment.prediction.probability, assessment.runner_up.probability
    # A model that is not trained yet favours no class, and so cannot tell.
    if first is None or second is None or len(set(assessment.probabilities.values())) == 1:
        return 0
    return 1 - abs(first - second)


@second_probability.register
def _of_second_class(assessment: Assessment) -> float | None:
    probabilities = list(assessment.probabilities.values())
    return probabilities[1] if len(probabilities) == 2 else None


@covers.register
def _is_in_set(assessment: Assessment, truth: Answer) -> bool | None:
    return None if assessment.prediction_set is None else truth in assessment.prediction_set


@covers.register
def _is_in_interval(assessment: RegressionAssessment, truth: Answer) -> bool | None:
    if assessment.prediction.interval is None:
        return None
    low, high = assessment.prediction.interval
    return isinstance(truth, float) and low <= truth <= high
