"""What earlier releases stored in a bundle, brought to today's form as it is read.

The files are never rewritten, and the versions of the model and its policies stay the same.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.policy import Policy


def upgraded_policies(policies: Mapping[str, Policy]) -> dict[str, Policy]:
    """Releases 1 and 2 stored a promise's unit only in the evidence."""
    return {name: policy.stating_unit() for name, policy in policies.items()}


def upgraded_familiarity(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Release 1 measured no angle to the classes, and kept no scores of ordinary images.

    Its limit stands for all those scores, so that a budget is fitted under the same limit.
    """
    ordinary = arrays["threshold"].reshape(1)
    return {"angle_scale": np.array([0.0, 1.0]), "ordinary": ordinary, **arrays}
