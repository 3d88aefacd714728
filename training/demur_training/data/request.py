"""What the user said about the data, what a bundle remembers of that, and what reading found."""

import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, field_serializer

from demur.cells import some
from demur.core.errors import DataError, OptionError
from demur.core.tags import MOST_PARTS, tags_of
from demur.tables import CODE_PAGES, Table, decode
from demur.tasks import TaskName

if TYPE_CHECKING:
    from demur_training.data.source import Source

# As a group or split column: use none, whatever the data holds.
NO_COLUMN = "none"
# The flags that may name a file or a folder, and that no bundle may therefore hold.
PATH_FLAGS = ("images", "masks", "legend")


class Remembered(BaseModel):
    """The content of a bundle's `reading.json`: how its data was read."""

    flags: dict[str, str] = {}
    # A hash of the header of each table.
    tables: set[str] = set()
    # The kinds of odd data that the user said were meant.
    meant: set[str] = set()
    mask_values: dict[int, str] = {}

    @field_serializer("tables", "meant")
    def _in_order(self, names: set[str]) -> list[str]:
        return sorted(names)


@dataclass(frozen=True)
class DataRequest:
    """One or more DATA arguments, with the flags that settle how they are read."""

    paths: tuple[str, ...]
    # None leaves these to the data.
    task: TaskName | None = None
    layout: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    study_column: str | None = None
    combine: str | None = None
    split_column: str | None = None
    images: str | None = None
    encoding: str | None = None
    masks: str | None = None
    ignore_value: str | None = None
    legend: str | None = None
    mask_orientation: Literal["upright", "stored"] | None = None
    mask_values: Literal["classes", "objects"] | None = None
    normal: str | None = None
    decimal: Literal["point", "comma"] | None = None
    allow_odd_data: bool = False
    tag_column: tuple[str, ...] = ()
    # The tags that a model is certified by. Unlike those asked for, the data may lack them.
    known_tags: tuple[str, ...] | None = None
    # Data that the caller has put together already. `paths` then only names it.
    source: "Source | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, data: "DataRequest | str | os.PathLike[str]") -> "DataRequest":
        return data if isinstance(data, DataRequest) else cls((os.fspath(data),))

    @property
    def flags(self) -> dict[str, str]:
        """Those that were given a value, but for the task."""
        given = {name: value for name, value in vars(self).items() if isinstance(value, str)}
        return {name: value for name, value in given.items() if value and name != "task"}

    @property
    def tag_names(self) -> tuple[str, ...]:
        names = {name.strip() for name in self.tag_column or self.known_tags or ()}
        return tuple(sorted(names - {NO_COLUMN}))

    @property
    def name(self) -> str:
        """For a model card, which is passed on and so holds no paths."""
        return ", ".join(map(_last_name, self.paths))

    @property
    def arguments(self) -> list[str]:
        """The request as words of a command line, with names in place of paths."""
        words = list(map(_last_name, self.paths))
        for name, value in self.flags.items():
            words += [as_flag(name), _last_name(value) if name in PATH_FLAGS else value]
        for name in self.tag_column:
            words += ["--tag-column", name]
        return words + ["--allow-odd-data"] * self.allow_odd_data

    def command(self, **settling: str) -> str:
        """The command that shows the data with these flags too."""
        given = {"task": self.task, **self.flags, **settling}
        flags = [f"{as_flag(name)}={value}" for name, value in given.items() if value]
        flags += [f"--tag-column={name}" for name in self.tag_column]
        return shlex.join(["demur", "inspect", *self.paths, *flags])


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _last_name(path: str) -> str:
    return Path(path).resolve().name


@dataclass
class Findings:
    """Collects what the user should be told while one request is read."""

    request: DataRequest
    remembered: Remembered = field(default_factory=Remembered)
    notes: list[str] = field(default_factory=list)
    # Rows and files that cannot be used. They stop the run unless they are to be skipped.
    problems: list[str] = field(default_factory=list)
    flags_used: set[str] = field(default_factory=set)
    tables_seen: list[str] = field(default_factory=list)
    to_remember: Remembered = field(default_factory=Remembered)
    # Whether the bundle's own data had the tables that are now being read.
    is_like_before: bool = True

    def __post_init__(self) -> None:
        given = self.request.flags
        self.to_remember.flags = {name: given[name] for name in given if name not in PATH_FLAGS}

    def saw(self, tables: Sequence[Table]) -> None:
        headers = {hashlib.sha256(repr(table.header).encode()).hexdigest() for table in tables}
        self.is_like_before = headers <= self.remembered.tables
        self.to_remember.tables |= headers
        self.tables_seen += [table.describe() for table in tables[:3]]

    def flag(self, name: str, header: Sequence[str] = (), *, always: bool = False) -> str | None:
        """As it was given, or else as it is remembered.

        A column's number or `none` means something else in another table. So a remembered flag
        counts only for tables like the bundle's own, or if it names a column of this `header`.
        """
        earlier = self.remembered.flags.get(name)
        if name in self.request.flags or not earlier:
            return self.request.flags.get(name)
        if not (always or self.is_like_before or earlier in header):
            return None
        self.to_remember.flags[name] = earlier
        note = f"The model's own data was read with {as_flag(name)} {earlier}, and so is this."
        if note not in self.notes:
            self.notes.append(note)
        return earlier

    def decode(self, name: str, content: bytes) -> tuple[str, str]:
        """The text and its encoding. A remembered one does not rule out Unicode."""
        earlier = self.remembered.flags.get("encoding")
        return decode(name, content, self.request.encoding, [earlier] if earlier else CODE_PAGES)

    def stop_unless_meant(self, kind: str, doubt: str) -> None:
        """For data that can be read, but is too good or too odd to be true."""
        if not (self.request.allow_odd_data or kind in self.remembered.meant):
            raise DataError(f"{doubt} If it is meant as it is, pass --allow-odd-data.")
        self.to_remember.meant.add(kind)

    def note_unlabelled(self, names: list[str]) -> None:
        if names:
            self.notes.append(f"Unlabelled images, which are not used: {by_folder(names)}.")

    def check_flags(self) -> None:
        """Refuse a flag that applied to nothing, since it is probably misspelt."""
        for name, value in self.request.flags.items():
            is_none = value == NO_COLUMN and name in (
                "group_column",
                "study_column",
                "split_column",
            )
            if name.endswith("_column") and name not in self.flags_used and not is_none:
                seen = " ".join(self.tables_seen) or "The data has no table."
                raise OptionError(f"{as_flag(name)}: there is no column '{value}'. {seen}")

    def check_tags(self, parts: Sequence[str]) -> None:
        """`parts` has each image's tags."""
        found = set(parts)
        if len(found) > MOST_PARTS:
            raise DataError(
                f"--tag-column gives {len(found):,} combinations of tags, and a model takes at "
                f"most {MOST_PARTS}. For a patient or a lot, use --group-column."
            )
        present = {name for part in found for name in tags_of(part)}
        for name in sorted(set(self.request.tag_names) - present):
            if self.request.tag_column:
                seen = " ".join(self.tables_seen) or "The data has no table."
                raise OptionError(f"--tag-column: no image has a value for '{name}'. {seen}")
            self.notes.append(
                f"The model is certified by '{name}', and these images have no such tag, so they "
                "speak for no value of it. To do without, pass --tag-column none."
            )


def by_folder(names: Iterable[str]) -> str:
    """The folders that hold most of these files, with counts."""
    folders = Counter(name.rpartition("/")[0] or "." for name in names)
    return some([f"{folder}/ ({count:,})" for folder, count in folders.most_common()])
