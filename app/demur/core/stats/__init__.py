"""Intervals and statistical tests, shared by calibration, reports and the monitor."""

from demur.core.stats.binomial import (
    exact_interval,
    fewest_trials,
    lower_bound,
    p_value,
    upper_bound,
)
from demur.core.stats.bootstrap import FEWEST_IMAGES, Estimate, resample
from demur.core.stats.conformal import conformal_floor, fewest_for_floor
from demur.core.stats.ranking import Ranking, ReferralCurve, RiskCurve, Roc, referral_curve, roc
from demur.core.stats.status import (
    STATUS_WORDS,
    Finding,
    Judgement,
    Status,
    Tally,
    compare_pairs,
    judge,
)
