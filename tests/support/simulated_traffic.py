"""Scores from a standard normal, of which the top fifth is referred."""

from datetime import UTC, datetime

import numpy as np

from demur.core.policy import Evidence
from demur.monitor.drift import Observation

THRESHOLD = 0.8416
NOW = datetime.now(UTC)


def calibrate(chance, images):
    scores = chance.standard_normal(images)
    edges = np.quantile(scores, np.arange(1, 10) / 10)
    return Evidence(
        images=images,
        referred=int((scores > THRESHOLD).sum()),
        wrongly_accepted=0,
        unit="image",
        score_edges=edges.tolist(),
        score_counts=np.bincount(np.searchsorted(edges, scores), minlength=10).tolist(),
    )


def traffic(chance, images, shift=0):
    scores = (chance.standard_normal(images) + shift).tolist()
    return [Observation(NOW, score > THRESHOLD, score) for score in scores]
