"""The record of a name's versions.

A name with versions has a folder of its own. It holds `versions.json`, and for each version a copy
of its bundle in `NUMBER/NAME/` that never changes. Replacing that one file is the whole change.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from demur.bundles.bundle import Bundle, read_document
from demur.core.errors import NotFoundError
from demur.models.schemas import Role, Version, VersionChange

RECORD = "versions.json"


@dataclass(frozen=True)
class Lineage:
    """Tells a name's record from an older copy of it, and from one that was begun anew."""

    began_at: float
    changes: int

    def is_continued_by(self, other: "Lineage | None") -> bool:
        return (
            other is not None and other.began_at == self.began_at and other.changes >= self.changes
        )


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    versions: tuple[Version, ...] = Field(min_length=1)
    # The last is in service, and a rollback removes it from here.
    served: tuple[int, ...] = Field(min_length=1)
    challenger: int | None = None
    history: tuple[VersionChange, ...]

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        numbers = [version.number for version in self.versions]
        if numbers != list(range(1, len(numbers) + 1)):
            raise ValueError("versions must be numbered from 1")
        if not {*self.served, self.challenger} <= {*numbers, None}:
            raise ValueError("it names a version that it does not list")
        return self

    @classmethod
    def read(cls, home: Path) -> "Record":
        return read_document(home / RECORD, cls)

    @property
    def in_service(self) -> Version:
        return self.numbered(self.served[-1])

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.versions[0].added_at.timestamp(), len(self.history))

    def numbered(self, number: int) -> Version:
        return self.versions[number - 1]

    def role(self, version: Version) -> Role:
        if version == self.in_service:
            return "in_service"
        return "challenger" if version.number == self.challenger else "earlier"

    def find(self, wanted: str) -> Version:
        """By number, or by model version: then the newest, and one not in service if any."""
        found = [each for each in self.versions if wanted in (str(each.number), each.model_version)]
        if not found:
            raise NotFoundError(
                f"There is no version '{wanted[:80]}'; the latest is {len(self.versions)}.",
                code="unknown_version",
            )
        return max(found, key=lambda version: (version != self.in_service, version.number))


def has_versions(folder: Path) -> bool:
    return os.path.exists(folder / RECORD)  # noqa: PTH110 (Path's raises on a long name)


def lineage_of(folder: Path) -> Lineage | None:
    """None for a plain bundle."""
    return Record.read(folder).lineage if has_versions(folder) else None


def version_folder(home: Path, number: int) -> Path:
    # A bundle takes its name from its folder.
    return home / str(number) / home.name


def open_version(home: Path, number: int) -> Bundle:
    return Bundle.open(version_folder(home, number))


def folder_in_service(folder: Path) -> Path:
    """Of a name's folder of versions. A plain bundle's folder is itself."""
    if not has_versions(folder):
        return folder
    return version_folder(folder, Record.read(folder).in_service.number)


def open_in_service(folder: Path) -> Bundle:
    return Bundle.open(folder_in_service(folder))
