"""Verdicts as the service hands them to retraining."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# The share of the random cases that set the limits of a fair sample, and so cannot certify.
SCOUTS = 0.25


@dataclass(frozen=True, slots=True)
class Example:
    """A case on its way to retraining."""

    case: str
    group: str | None
    # As its task stores it, so a mask is a name for `Verdicts.read_attachment`. None if unusable.
    truth: str | float | tuple[str, ...] | None
    # From 0 to 1, and the same in every retraining. It decides what the case is used for.
    lot: float
    # Whether it is in the random share, which never trains; and in the part that may certify.
    kept_apart: bool
    fair: bool
    # False if no verdict of it may confirm a promise. Accepting it then counts as an error.
    is_known: bool = True
    # For a model that runs elsewhere: the (T, K) probabilities that were sent.
    scores: list[list[float]] | None = None
    # Its tags, as `core/tags.py` writes them.
    part: str = ""
    # For a study: how many images it has, and which of them `Verdicts.read_image` gives.
    study_size: int = 0
    image: int = 0


@dataclass(frozen=True)
class Attempts:
    """A model's earlier retrainings, with which the next shares the risk of a false certificate."""

    moments: Sequence[float]
    # For each policy, when a version that certified it was last promoted for the first time.
    certified_at: Mapping[str, float]
    record_another: Callable[[], None]

    def risk_share(self, policy: str) -> float:
        """The next attempt's share. Those of all attempts, however many, add up to at most 1."""
        number = 1 + sum(moment > self.certified_at.get(policy, 0) for moment in self.moments)
        return 1 / (number * (number + 1))


@dataclass(frozen=True)
class Verdicts:
    """All that the review queue has for retraining one model."""

    examples: list[Example]
    # These read from the database, so that no copy of a case's image is left anywhere.
    read_image: Callable[[Example], bytes]
    read_attachment: Callable[[Example], str]
    added_classes: tuple[str, ...]
    # How many cases have no verdict yet.
    waiting: int
    # Verdicts of the random share that cannot certify until other cases are answered.
    held_back: int
    # Cases of the fair sample that were deleted, and so count as errors.
    lost: int
    # Why the monitor no longer takes the traffic to be like the calibration images, if so.
    shift: str | None
    # The images that came before this moment are unlike today's, and certify nothing.
    fair_since: float
    attempts: Attempts
