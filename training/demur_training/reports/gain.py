"""What the draws earn over one plain pass of the same network, on the same images."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Floats, Indices, ScoreName
from demur.core.stats import Estimate, Ranking, resample
from demur_training.calibration.observations import Observations
from demur_training.reports.reliability import Confidence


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
    """The draws are ranked by `score`, and the plain pass by its top probability."""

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
