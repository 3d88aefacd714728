"""What a caller asks for. Every route that takes images builds one `PredictionRequest`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demur.core.errors import DemurError, LimitError, NotFoundError
from demur.core.given_scores import Scores
from demur.images import ImageLimits, Preprocessing, read_pixels
from demur.models.model_store import ModelStore
from demur.models.predictor import Predictor
from demur.models.studies import check_takes_studies
from demur.runtime.inputs import InputArray
from demur.serving.capacity import Reservation
from demur.tasks import TASKS, AnyAssessment

# Files up to this size are in memory, and reading or hashing them costs less than a thread.
SMALL_UPLOAD = 2**17
# An image is brought to this size only to learn whether it can be read.
TRIAL_SIZE = Preprocessing(width=32, height=32)


def digest(value: object) -> str:
    """Return the SHA-256 of a value as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class Upload:
    name: str | None
    # Large parts wait on disk, so call this in a worker thread.
    read: Callable[[], bytes]
    size: int = 0
    # Set for a model that runs elsewhere. The file is then only for the reviewer, and may be empty.
    scores: Scores | None = None
    reference: str | None = None

    def content_hash(self) -> str | None:
        """Return the file's SHA-256, or None if it is too large to be read."""
        try:
            return hashlib.sha256(self.read()).hexdigest()
        except LimitError:
            return None

    def check_readable(self, limits: ImageLimits, reservation: Reservation) -> None:
        """Raise the error that any model would for this file. May block."""
        with reservation.decoding(limits) as reserving:
            read_pixels(self.read(), TRIAL_SIZE, reserving)


@dataclass(frozen=True, kw_only=True)
class PredictionRequest:
    """The options are as the caller gave them, so a retry's may name what has been removed."""

    uploads: Sequence[Upload] = ()
    model: str | None = None
    # If set, the request is refused unless the model is at this version.
    version: str | None = None
    policy: str | None = None
    samples: int | None = None
    include: frozenset[str] = frozenset()
    # Further extras, to include only if the model's task has them.
    include_if_offered: frozenset[str] = frozenset()
    # For every upload that has none of its own.
    reference: str | None = None
    group: str | None = None
    # Its tags, as `core/tags.py` writes them.
    part: str = ""
    # False stores and counts nothing.
    queue: bool = True
    # The caller's name and their Idempotency-Key.
    retry_key: tuple[str, str] | None = None
    # Whether an image that cannot be read fails the whole request, and not only itself.
    all_or_none: bool = False
    # Whether its images get one answer together. That needs `all_or_none`.
    is_study: bool = False
    # Whether each answer is to come with what the model saw.
    return_inputs: bool = False

    @property
    def file_names(self) -> list[str | None]:
        return [upload.name for upload in self.uploads]

    def choose_model(self, models: ModelStore) -> Predictor:
        """Return the model that is asked for. Raises if it cannot answer with these options."""
        predictor = models.get(self.model)
        if self.version not in (None, predictor.bundle.version):
            raise NotFoundError(
                f"Model '{predictor.name}' is at version {predictor.bundle.version}.",
                code="unknown_version",
            )
        predictor.check_options(self.policy, self.samples, self.include)
        if self.is_study:
            check_takes_studies(predictor)
        return predictor

    def extras(self, task: str) -> frozenset[str]:
        """Return the extras that a reply of that task is to hold."""
        return self.include | self.include_if_offered.intersection(TASKS[task].extras)

    @property
    def is_small(self) -> bool:
        """Whether its uploads can be read and hashed without holding up other requests."""
        has_scores = any(upload.scores for upload in self.uploads)
        return not has_scores and sum(upload.size for upload in self.uploads) <= SMALL_UPLOAD


@dataclass(frozen=True)
class Answered:
    assessment: AnyAssessment
    # What the model saw, if the request has `return_inputs`.
    input: InputArray | None = None


# For each upload, in order: its answer, or the reason why it cannot be read. A study has one.
Outcomes = list[Answered | DemurError]
