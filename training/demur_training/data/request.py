"""What the user said about the data, and what was found while reading it."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from demur.core.errors import OptionError
from demur_training.data.names import some as some
from demur_training.data.source import Source, TaskName

COLUMN_ROLES = ("path", "label", "group", "split")
# As a group or split column: use none, whatever the data holds.
NO_COLUMN = "none"
# The flags that may name a file or a folder.
PATH_FLAGS = ("images", "masks", "legend")


@dataclass(frozen=True)
class DataRequest:
    """One or more DATA arguments, with the flags that settle how they are read."""

    paths: tuple[str, ...]
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    images: str | None = None
    encoding: str | None = None
    # None leaves it to what the data looks like.
    task: TaskName | None = None
    masks: str | None = None
    ignore_value: str | None = None
    legend: str | None = None
    mask_orientation: Literal["upright", "stored"] | None = None
    decimal: Literal["point", "comma"] | None = None
    # Data that the caller has put together already. `paths` then only names it.
    source: Source | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, data: "DataRequest | str | os.PathLike[str]") -> "DataRequest":
        return data if isinstance(data, DataRequest) else cls((os.fspath(data),))

    def column(self, role: str) -> str | None:
        name: str | None = getattr(self, f"{role}_column", None)
        return name

    def folder_level(self, role: str) -> int | None:
        """2 if the column for that role is given as `folder2`."""
        match = re.fullmatch(r"folder([1-9])", self.column(role) or "")
        return int(match[1]) if match else None

    @property
    def where_to_look(self) -> str:
        """The end of a message about images that were not found."""
        if self.images:
            return f"The images were looked for in {self.images}."
        return "If the images are elsewhere, name their folder with --images."

    @property
    def name(self) -> str:
        """For a model card, which is passed on and so holds no paths."""
        return ", ".join(map(_last_name, self.paths))

    @property
    def arguments(self) -> list[str]:
        """The request as words of a command line, with names in place of paths."""
        given = [
            word
            for name, value in vars(self).items()
            if isinstance(value, str) and value and name != "task"
            for word in (
                f"--{name.replace('_', '-')}",
                _last_name(value) if name in PATH_FLAGS else value,
            )
        ]
        return [*map(_last_name, self.paths), *given]


def _last_name(path: str) -> str:
    return Path(path).resolve().name


@dataclass
class Findings:
    """Collects what the user should be told while one request is read."""

    request: DataRequest
    notes: list[str] = field(default_factory=list)
    # Rows and files that cannot be used. They stop the run unless they are to be skipped.
    problems: list[str] = field(default_factory=list)
    flags_used: set[str] = field(default_factory=set)
    columns_seen: list[str] = field(default_factory=list)

    def note_unlabelled(self, names: list[str]) -> None:
        if names:
            self.notes.append(f"Unlabelled images, which are not used: {by_folder(names)}.")

    def check_flags(self) -> None:
        """Refuse a flag that applied to nothing, since it is probably misspelt."""
        for role in COLUMN_ROLES:
            name = self.request.column(role)
            is_none = name == NO_COLUMN and role in ("group", "split")
            if name and not is_none and role not in self.flags_used:
                seen = " ".join(self.columns_seen) or "The data has no table that lists images."
                raise OptionError(f"--{role}-column: there is no column '{name}'. {seen}")
        if self.request.images and "images" not in self.flags_used:
            raise OptionError("--images says where a table's images are, but no table lists any.")


def by_folder(names: Iterable[str]) -> str:
    """The folders that hold most of these files, with counts."""
    folders = Counter(name.rpartition("/")[0] or "." for name in names)
    return some([f"{folder}/ ({count:,})" for folder, count in folders.most_common()])
