"""Standing in for a population whose class mix differs from that of the labelled images.

A random subsample with the population's mix is itself a random sample of that population, so the
exact tests apply to it unchanged. Weighting the images would keep more of them, but is not exact.
"""

import bisect
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from demur.core.arrays import Flags, Floats, Indices
from demur.core.assessment import Target
from demur.core.stats import p_value
from demur_training.calibration.observations import Observations

# The subsample is the largest for which each class has enough images with this chance.
CHANCE_OF_ENOUGH = 0.99


@dataclass(frozen=True)
class Population:
    # The images in the subsample, and how many more it called for than there were.
    rows: Flags
    missing: int
    # Each image's share of the population, for estimates that promise nothing.
    weights: Floats
    # The classes whose share among the other classes' images is unchanged.
    same_negatives: frozenset[str]

    @classmethod
    def draw(cls, seen: Observations, prevalence: Mapping[str, float] | None) -> "Population":
        """The classes that `prevalence` does not name share the rest as they do in `seen`."""
        if not prevalence:
            everything = np.ones(len(seen), dtype=bool)
            return cls(everything, 0, ~seen.is_unknown / len(seen), frozenset(seen.classes))
        parts = [seen.labels == seen.classes.index(label) for label in prevalence]
        shares = list(prevalence.values())
        if len(prevalence) < len(seen.classes):
            parts.append(~np.any(parts, axis=0) & ~seen.is_unknown)
            shares.append(1 - sum(shares))
        available = np.sum(parts, axis=1)
        # Seeded by the images, so that the same data gives the same policy.
        digest = hashlib.sha256(seen.summary.mean.round(2).tobytes()).digest()
        generator = np.random.default_rng(list(digest))
        wanted = generator.multinomial(_largest_size(available, shares), shares)
        rows = np.zeros(len(seen), dtype=bool)
        for part, count in zip(parts, wanted, strict=True):
            rows[generator.permutation(np.flatnonzero(part))[:count]] = True
        weights = np.divide(shares, np.maximum(available, 1)) @ np.array(parts)
        unchanged: Iterable[str] = ()
        if len(seen.classes) == 2:
            unchanged = seen.classes
        elif len(parts) == 2:
            unchanged = prevalence
        return cls(rows, int(wanted.sum() - rows.sum()), weights, frozenset(unchanged))

    def uncounted(self, seen: Observations) -> int:
        """How many images may belong to the subsample, and yet are not among its rows."""
        return self.missing + seen.lost + int((seen.is_unknown & ~self.rows).sum())

    def changes(self, target: Target) -> bool:
        """Whether the class mix can change the target's rate."""
        if target.kind == "false_positive":
            return target.label not in self.same_negatives
        return target.kind == "error"

    def rows_for(self, target: Target) -> Flags:
        """The images that may count towards a target: all of them, if the mix does not matter."""
        return self.rows if self.changes(target) else np.ones_like(self.rows)


def _largest_size(available: Indices, shares: list[float]) -> int:
    def too_large(size: int) -> bool:
        parts = zip(available, shares, strict=True)
        return any(p_value(count, size, share) < CHANCE_OF_ENOUGH for count, share in parts)

    return bisect.bisect_left(range(available.sum() + 1), True, key=too_large) - 1
