"""What all tasks share in showing a reply: rows of tensors, and the picture that the model saw."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from demur.images import Pixels, data_url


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


class Evidence(Protocol):
    """What a task's `card.html` draws of one answer."""

    @property
    def has_answer(self) -> bool:
        """False if the network gave NaN or infinity."""


@dataclass(frozen=True)
class Seen:
    """The image as the model saw it, after resizing."""

    picture: str
    width: int
    height: int

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        return cls(data_url(pixels), pixels.shape[1], pixels.shape[0])
