"""Holds, and the answers that went out before one, as the API sends and takes them."""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from demur.core.schemas.text import Note


class HoldRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    note: Note | None = Field(None, examples=["The lamp was changed."])
    since: AwareDatetime | None = Field(
        None, description="When the trouble began. Default: as the audits suggest.", examples=[None]
    )


class Hold(BaseModel):
    model: str = Field(examples=["cifar10"])
    cause: Literal["broken", "request"] = Field(
        description="`broken`: the audits showed a limit on error to be broken. More may be added."
    )
    by: str
    note: str | None
    at: datetime
    since: datetime = Field(description="When the trouble probably began.")

    def why(self) -> str:
        if self.cause == "request":
            return f"{self.by} asked for it{f': {self.note}' if self.note else '.'}"
        return self.note or ""


class HoldReport(Hold):
    answered_alone: int = Field(description="Answers since then that the ledger remembers.")
    in_review: int = Field(description="Those of them that are cases, and so have an image.")


class Resumed(BaseModel):
    model: str
    by: str
    at: datetime


# What each webhook message about a hold carries.
EVENTS: dict[str, type[BaseModel]] = {"promise.held": Hold, "promise.resumed": Resumed}
