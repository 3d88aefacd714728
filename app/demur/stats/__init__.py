"""Intervals and statistical tests, shared by calibration, reports and the monitor."""

from demur.stats.binomial import exact_interval, fewest_trials, lower_bound, p_value, upper_bound
from demur.stats.bootstrap import FEWEST_IMAGES, Estimate, resample
from demur.stats.conformal import conformal_floor, fewest_for_floor
from demur.stats.ranking import Ranking, RiskCurve
from demur.stats.screening import ReferralCurve, Roc, referral_curve, roc
from demur.stats.status import STATUS_WORDS, Judgement, Status, Tally, judge
