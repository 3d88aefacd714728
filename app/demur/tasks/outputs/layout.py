"""What a task's layout provides, and the figures that the replies of all tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from demur.core.schemas.replies import AnyAssessment
from demur.tables import Cell

Reply = TypeVar("Reply", bound=AnyAssessment)
WIDEST_NAME = 40


@dataclass(frozen=True)
class Output:
    """One image's row of a tensor."""

    datatype: Literal["FP64", "BYTES", "BOOL"]
    read: Callable[[Any], Sequence[Any]]
    # The length of a row, if the tensor has two axes.
    width: int | Literal["classes"] | None = None
    # The `include` name that a reply needs for it.
    extra: str | None = None
    # Whether its one value is a PNG file in base64.
    is_picture: bool = False


def score_outputs(names: Iterable[str]) -> dict[str, Output]:
    def score(name: str) -> Output:
        return Output("FP64", lambda reply: [getattr(reply.uncertainty, name)])

    return {name: score(name) for name in names}


REFERRAL_OUTPUTS = {
    "novelty": Output("FP64", lambda reply: [reply.novelty and reply.novelty.value]),
    "refer": Output("BOOL", lambda reply: [reply.referral.refer]),
    "case": Output("BYTES", lambda reply: [reply.referral.case or ""]),
}


class Layout(ABC, Generic[Reply]):
    outputs: ClassVar[Mapping[str, Output]]

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.name_width = min(WIDEST_NAME, max(map(len, (*classes, "label"))))

    @abstractmethod
    def heading(self) -> str:
        """The titles over the answer, in a table of plain text."""

    @abstractmethod
    def answer(self, reply: Reply) -> str:
        """The answer, aligned with the heading."""

    def remark(self, reply: Reply) -> str:
        """Text of any length, for the end of the line."""
        return ""

    @abstractmethod
    def columns(self) -> list[str]:
        """The columns of `demur predict --format csv`."""

    @abstractmethod
    def answer_cells(self, reply: Reply) -> dict[str, Cell]: ...

    def cells(self, reply: Reply) -> dict[str, Cell]:
        """Every figure by its column's name. A spreadsheet takes those that it has columns for."""
        referral, novelty = reply.referral, reply.novelty
        return {
            **referral.model_dump(include={"refer", "policy", "score", "value", "threshold"}),
            "reasons": " ".join(referral.reasons),
            "novelty": novelty and novelty.value,
            "novelty_threshold": novelty and novelty.threshold,
            **reply.uncertainty.model_dump(),
            **self.answer_cells(reply),
        }
