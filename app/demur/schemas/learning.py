"""Labels that come later, new classes, and verdicts as retraining takes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from demur.schemas.cases import Verdict
from demur.schemas.text import Storable, Tag

MOST_RELABELLED = 1_000


class Label(Verdict):
    """The truth about an image that was sent earlier."""

    id: Tag | None = Field(None, description="The `id` of the reply, or that of its case.")
    reference: Tag | None = Field(None, examples=[None])
    model: Storable | None = Field(None, description="Narrows a `reference`.", examples=[None])
    group: Tag | None = Field(None, description="Narrows a `reference`.", examples=[None])

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if bool(self.id) == bool(self.reference):
            raise ValueError("give either id or reference")
        return self


class RecordedLabel(BaseModel):
    case: str | None = Field(description="The case whose verdict it now is, if the image has one.")
    changed: bool = Field(description="False if the image had this label already.")


class Refusal(BaseModel):
    where: str = Field(examples=["line 7"])
    detail: str


class RecordedLabels(BaseModel):
    recorded: int = 0
    unchanged: int = Field(0, description="Images that had this label already.")
    unlabelled: int = Field(0, description="Rows or tasks with no label.")
    refused: list[Refusal] = []


class NewClass(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Tag = Field(examples=["fox"])
    cases: list[Tag] = Field(
        [], max_length=MOST_RELABELLED, description="'None of these' cases that are of this class."
    )


@dataclass(frozen=True)
class Example:
    """A case with a verdict, on its way to retraining."""

    case: str
    # None for "none of these", and where the truth is a value or a mask.
    label: str | None
    group: str | None
    # Whether it is in the random share, which never trains; and in the part that may certify.
    kept_apart: bool
    fair: bool
    # Its file, or for a model that runs elsewhere the (T, K) probabilities that were sent.
    given: Path | list[list[float]]
    value: float | None = None
    # As `demur.images.masks.encode_mask` writes it, in the class numbers of the version in service.
    mask: str | None = None

    @property
    def truth(self) -> str | float | None:
        """As `Task.is_wrong` takes it. None for "none of these"."""
        return self.value if self.value is not None else self.mask or self.label


@dataclass(frozen=True)
class Verdicts:
    """All that the review queue has for retraining one model."""

    examples: list[Example]
    added_classes: tuple[str, ...]
    # How many cases have no verdict yet.
    waiting: int
    # Why the monitor no longer takes the traffic to be like the calibration images, if so.
    shift: str | None
    # The images that came before this moment are unlike today's, and certify nothing.
    fair_since: float
