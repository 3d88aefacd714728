"""Telling a reviewer in plain words why a case came to them, without giving an audit away."""

from demur.core.assessment import Referral
from demur.core.decision import EXPLANATIONS

ON_HOLD = "The model was on hold, so every image went to a person."
WITHHELD = "Whether the model asked for help is not shown, since random checks must look the same."
WATCHED = "The model is under closer watch, so a person checks some answers that it is sure of."


def explain_referral(referral: Referral, *, blind: bool) -> str:
    """Every audit is blind. If a blind referral gave its reason, audits would be those with none.

    So a blind case names only a reason that held for every image of its time.
    """
    if referral.guard and referral.guard.state == "held":
        return ON_HOLD
    if "uncertified" in referral.reasons:
        return EXPLANATIONS["uncertified"]
    if blind:
        return WITHHELD
    reason = next((reason for reason in EXPLANATIONS if reason in referral.reasons), None)
    if reason is None:
        # An answer that a hold recalled reads the same as one that a tighter threshold referred.
        return WATCHED
    if reason == "inconclusive" and referral.screening:
        return f"{EXPLANATIONS[reason]} {referral.screening.describe()}"
    return EXPLANATIONS[reason]
