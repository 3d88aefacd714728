"""What a caller sent."""

from collections.abc import Callable
from dataclasses import dataclass

from demur.core.given_scores import Scores


@dataclass(frozen=True)
class Upload:
    name: str | None
    # Large parts wait on disk, so call this in a worker thread.
    read: Callable[[], bytes]
    size: int = 0
    # Set for a model that runs elsewhere. The file is then only for the reviewer, and may be empty.
    scores: Scores | None = None
