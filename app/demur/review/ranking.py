"""What the queue sorts and filters cases by.

Any reply can be ranked by its deciding score. One that has class probabilities gives more to go on.
"""

from functools import singledispatch

from demur.schemas.assessment import Assessment, Referral
from demur.schemas.replies import AnyAssessment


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
