"""Where a `--fast` policy looks at an image's draws, and how clear acceptance must be there."""

from demur.bundles import Manifest
from demur.core.errors import OptionError
from demur.core.policy import Stopping
from demur.models.predictor import Predictor

# Chosen on the CIFAR-10 validation split: few stops, and no decision changed there.
STOPS = (6, 16, 48)
STANDARD_ERRORS = 6
# One pass does not show how the next will differ, so the score is scaled up. On that split, this
# much runs about 1.5 of four views and changes under 1% of the decisions.
PASS_STOPS = (1, 2, 4, 8)
PASS_HEADROOM = 2


def stops_of(manifest: Manifest) -> tuple[int, ...]:
    passes = manifest.passes
    if len(passes) == 1:
        return tuple(count for count in STOPS if count < manifest.samples)
    ends = (passes[count - 1].draws.stop for count in PASS_STOPS if count < len(passes))
    return tuple(end for end in ends if end > 1)


def may_stop_early(predictor: Predictor) -> bool:
    """It takes independent draws, or passes that can be left out."""
    return predictor.source.independent or len(predictor.bundle.manifest.passes) > 1


def usual_stopping(manifest: Manifest) -> Stopping:
    if not (after := stops_of(manifest)):
        raise OptionError(
            f"This model makes only {manifest.samples} draws, so it cannot stop earlier."
        )
    if len(manifest.passes) == 1:
        return Stopping(after=after, standard_errors=STANDARD_ERRORS)
    return Stopping(after=after, standard_errors=1, headroom=PASS_HEADROOM)
