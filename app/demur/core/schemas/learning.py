"""Labels that come later, new classes, and verdicts as retraining takes them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from demur.core.schemas.cases import Verdict
from demur.core.schemas.text import Storable, Tag

MOST_RELABELLED = 1_000
# The share of the random cases that set the limits of a fair sample, and so cannot certify.
SCOUTS = 0.25


class Label(Verdict):
    """The truth about an image that was sent earlier."""

    id: Tag | None = Field(None, description="The `id` of the reply, or that of its case.")
    reference: Tag | None = Field(None, examples=[None])
    model: Storable | None = Field(None, description="Only this model's images.", examples=[None])
    group: Tag | None = Field(None, description="Narrows a `reference`.", examples=[None])

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if bool(self.id) == bool(self.reference):
            raise ValueError("give either id or reference")
        return self


class RecordedLabel(BaseModel):
    case: str | None = Field(description="The case whose verdict it now is, if the image has one.")
    changed: bool = Field(description="False if the image had this label already.")
    replaced: str | None = Field(
        None,
        description="Present if it had another verdict or label.",
        exclude_if=lambda replaced: replaced is None,
    )


class Refusal(BaseModel):
    where: str = Field(examples=["line 7"])
    detail: str


Fate = Literal["recorded", "replaced", "unchanged", "repeated", "unlabelled", "refused"]


class RowFate(BaseModel):
    where: str = Field(examples=["line 7"])
    image: str = Field(description="The id or the reference that the row gave.")
    fate: Fate
    detail: str = ""


class RecordedLabels(BaseModel):
    recorded: int = Field(description="Those that replaced another too.")
    replaced: int = Field(description="Images that had another verdict or label.")
    unchanged: int = Field(description="Images that had this label already.")
    repeated: int = Field(description="Rows that say the same as an earlier one.")
    unlabelled: int = Field(description="Rows or tasks with no label.")
    refused: list[Refusal]
    rows: list[RowFate] = Field(description="What became of each row, in the file's order.")

    @classmethod
    def of(cls, rows: list[RowFate]) -> Self:
        fates = Counter(row.fate for row in rows)
        return cls(
            recorded=fates["recorded"] + fates["replaced"],
            replaced=fates["replaced"],
            unchanged=fates["unchanged"],
            repeated=fates["repeated"],
            unlabelled=fates["unlabelled"],
            refused=[
                Refusal(where=row.where, detail=row.detail) for row in rows if row.fate == "refused"
            ],
            rows=rows,
        )


class NewClass(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Tag = Field(examples=["fox"])
    cases: list[Tag] = Field(
        [], max_length=MOST_RELABELLED, description="'None of these' cases that are of this class."
    )


@dataclass(frozen=True, slots=True)
class Example:
    """A case on its way to retraining."""

    case: str
    group: str | None
    # A class, a number, or a name for `Verdicts.read_mask`. None if it has none that can be used.
    truth: str | float | None
    # From 0 to 1, and the same in every retraining. It decides what the case is used for.
    lot: float
    # Whether it is in the random share, which never trains; and in the part that may certify.
    kept_apart: bool
    fair: bool
    # False if no verdict of it may confirm a promise. Accepting it then counts as an error.
    is_known: bool = True
    # For a model that runs elsewhere: the (T, K) probabilities that were sent.
    scores: list[list[float]] | None = None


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
    read_mask: Callable[[Example], str]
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
