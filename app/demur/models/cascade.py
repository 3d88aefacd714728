"""A cascade's second step: the images that the first model's gate refers get both models.

The gate is part of the model, and the same under every policy. So a cascade gives each image one
answer and one set of scores, as any model does, and every kind of promise can be made of them.
"""

from dataclasses import replace

import numpy as np

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import FAMILIARITY
from demur.core.arrays import Floats
from demur.core.decision import Looks, decide
from demur.core.policy import Policy
from demur.images import Images, Pixels, read_pixels, second_of
from demur.runtime.draws.source import Batch
from demur.runtime.familiarity import Familiarity
from demur.tasks.task import Sampled

# Models that each rule out the other's class must still leave something to normalise.
LEAST_PROBABILITY = 1e-100


def geometric_mean(first: Floats, second: Floats) -> Floats:
    """Of probabilities over the last axis. It is sure only where neither model objects."""
    roots = np.sqrt(first.clip(LEAST_PROBABILITY) * second.clip(LEAST_PROBABILITY))
    return np.asarray(roots / roots.sum(axis=-1, keepdims=True))


class SecondModel:
    def __init__(self, bundle: Bundle) -> None:
        assert bundle.manifest.cascade is not None
        self._gate, self._task = bundle.manifest.cascade.gate, bundle.task
        self._samples = bundle.manifest.samples
        second = bundle.second
        self._preprocessing = second.manifest.preprocessing
        self._columns = [second.manifest.classes.index(name) for name in self._task.classes]
        has_check = FAMILIARITY in second.manifest.files
        self._check = second.parse(FAMILIARITY, Familiarity.from_bytes) if has_check else None

    def gate(self, samples: int) -> Policy:
        """Its stops among the first model's draws hold only for the usual T."""
        if samples == self._samples:
            return self._gate
        return self._gate.model_copy(update={"stopping": None})

    def follow(self, first: Sampled, batch: Batch, images: Images) -> Sampled:
        """The cascade's result, from the first model's under the gate, with its draws kept."""
        task, gate, draws = self._task, self._gate, first.draws
        looks, unfamiliarity = Looks.final(first.summary, gate.score), first.unfamiliarity
        hard = np.flatnonzero(decide(gate, looks, unfamiliarity, task).referred)
        if len(hard):
            assert batch.then is not None
            second = batch.then(np.stack([self._pixels(images[row]) for row in hard.tolist()]))
            theirs = task.to_draws(second.draw(np.arange(len(hard)), 0, draws.shape[1]))
            draws[hard] = geometric_mean(draws[hard], theirs[..., self._columns])
            if self._check and unfamiliarity is not None:
                # Both are on one scale. What only one finds strange is mostly a false alarm.
                unfamiliarity[hard] += self._check.unfamiliarity(second.features)
                unfamiliarity[hard] /= 2
        totals = task.totals(len(draws))
        for count in np.unique(first.counts):
            rows = np.flatnonzero(first.counts == count)
            totals.add(rows, draws[rows, :count])
            # A study joins T draws of each image, so one that stopped early repeats its own.
            draws[rows] = draws[rows, :count].take(range(draws.shape[1]), axis=1, mode="wrap")
        return replace(first, summary=totals.summary())

    def _pixels(self, image: Pixels) -> Pixels:
        """Pixels that no reader made are taken for the upload itself."""
        later = second_of(image)
        return later.make() if later else read_pixels(image, self._preprocessing)
