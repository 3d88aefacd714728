"""What a model that runs elsewhere said of labelled images: a label, and a column for each class.

Equal pixels mean one image, but equal scores do not: rounded or saturated probabilities repeat, and
mostly in the surest rows. Taking those for images already used would leave out a biased sample. So
single rows are recognised only in a table where chance cannot explain a match. Any other table is
recognised as a whole or not at all.
"""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from demur.cells import NO_VALUE, clean_text, loose_spelling, some
from demur.core.anomaly_scale import AnomalyScale
from demur.core.arrays import Flags, Floats, Indices
from demur.core.errors import DataError, ImageError
from demur.images import ImageInput
from demur.runtime.draws.given import FULL_DECIMALS, normalise
from demur.tables import Table
from demur.tasks import TASKS
from demur_training.data import score_columns as kinds
from demur_training.data.dataset import Dataset
from demur_training.data.files import TABLE_ENDINGS, Folder
from demur_training.data.history import Fingerprints, History
from demur_training.data.label_tables import (
    Roles,
    asked_column,
    open_tables,
    tag_columns,
)
from demur_training.data.request import DataRequest, Findings, Remembered
from demur_training.data.score_columns import Kind
from demur_training.data.source import Source
from demur_training.data.splits import find_clusters

# In a table of distinctive rows, a smaller share than this repeats.
MOST_REPEATED = 0.01
# No limit on error can be certified with fewer rows.
FEWEST_TO_DOUBT = 20


class ImportedTable(BaseModel):
    """The content of a bundle's `table.json`. The digest gives each model its own version."""

    values: Kind
    sha256: str


@dataclass(frozen=True, kw_only=True)
class ScoreSource(Source):
    """One row an image. With a `draw` column, an image has several of the file's lines."""

    # What a caller has to make of a table's logits.
    from_logits: ClassVar[str] = "the softmax of the logits, or the sigmoid of a single one"

    kind: Kind
    # (N, T, K). Anomaly scores stay as they are, in (N, 1, 1), until `load` is given their scale.
    probabilities: Floats
    lines: list[int]
    # Empty text where the table gives none.
    ids: list[str]

    @property
    def right(self) -> Flags:
        """Whether each row's scores give its truth."""
        return np.asarray(self.probabilities.mean(axis=1).argmax(axis=1) == self.labels)

    @property
    def advice(self) -> str | None:
        """What to tell the user if the scores say little more than guessing would."""
        share = self.right.mean()
        if share >= 1.2 / len(self.classes):
            return None
        return f"Only {share:.0%} of the rows are right. Check which class each column is of."

    def without_names(self) -> Self:
        return replace(self, names=[f"line {line}" for line in self.lines])

    def load(
        self, history: History, classes: tuple[str, ...], scale: AnomalyScale | None = None
    ) -> Dataset:
        """The dataset for a bundle with that history, which has the classes in that order."""
        order = [0] if scale else [self.classes.index(name) for name in classes]
        values = self.probabilities[..., order]
        ordered = replace(self, probabilities=values)
        fingerprints = ordered.fingerprints(np.concatenate(list(history.used.values())))
        source = ordered.with_classes(classes)
        probabilities = scale.probabilities(values[..., 0]) if scale else values
        # Rows are one image only if they have one id.
        pictures = find_clusters(fingerprints, self.ids)
        return Dataset(
            source,
            np.arange(len(source)),
            normalise(probabilities, TASKS[self.task].draws_are_softmax),
            source.labels,
            source.given_splits,
            fingerprints,
            clusters=find_clusters(pictures.astype(np.uint64), self.groups),
            pictures=pictures,
        )

    def digest(self) -> str:
        """The same for the same scores, in any order of rows."""
        return hashlib.sha256(b"".join(sorted(self._row_digests()))).hexdigest()

    def fingerprints(self, used: Fingerprints) -> Fingerprints:
        """A different number for each row, which is among `used` if its image was used."""
        digests = self._row_digests()
        counts = Counter(digests)
        repeats = np.array([counts[digest] - 1 for digest in digests])
        is_precise = kinds.usual_decimals(self.probabilities[:, 0] % 1) == FULL_DECIMALS
        if is_precise and (repeats > 0).mean() < MOST_REPEATED:
            return self._numbered(digests)
        if all(self.ids):
            keys = [digest + name.encode() for digest, name in zip(digests, self.ids, strict=True)]
            by_id = self._numbered(keys)
            if not _is_coincidence(np.isin(by_id, used), repeats):
                return by_id
        whole = self.digest().encode()
        return self._numbered([whole + digest for digest in digests])

    def _row_digests(self) -> list[bytes]:
        return [hashlib.sha256(row.tobytes()).digest() for row in self.probabilities]

    def _numbered(self, keys: Sequence[bytes]) -> Fingerprints:
        """Hash each key with the number of equal ones before it, in an order that sorting keeps."""
        before: Counter[bytes] = Counter()
        fingerprints = np.empty(len(keys), dtype=np.uint64)
        rows = zip(
            self.labels, self.groups, self.given_splits, self.ids, range(len(keys)), strict=True
        )
        for *_, row in sorted(rows):
            numbered = b"%d %b" % (before[keys[row]], keys[row])
            fingerprints[row] = int.from_bytes(hashlib.blake2b(numbered, digest_size=8).digest())
            before[keys[row]] += 1
        return fingerprints


def _is_coincidence(matched: Flags, repeats: Indices) -> bool:
    """Whether rows match used ones only as often as ids that start afresh in each table would.

    Such an id meets equal scores about as often as those scores occur, so the rarest tenth tell.
    """
    if matched.all() or not matched.any():
        return False
    rare = repeats <= np.quantile(repeats, 0.1)
    expected = (repeats[rare] + 1).sum() / len(repeats)
    return bool(matched[rare].sum() <= expected + 4 * np.sqrt(expected))


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLE_ENDINGS) and not Path(path).is_dir()


class ScoreReader(NamedTuple):
    """A task's own part of reading a table of scores."""

    # The columns of the truth. Empty if the table has none.
    find_truths: Callable[[Table, Findings], list[int]]
    # From those columns, a model's classes, and what the numbers are or else are taken to be.
    read: Callable[
        [Table, list[int], Findings, Sequence[str] | None, Kind | None, Kind | None], ScoreSource
    ]


def open_scores(
    reader: ScoreReader,
    request: DataRequest,
    classes: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
    remembered: Remembered | None,
) -> ScoreSource:
    path, findings = Path(request.paths[0]), Findings(request, remembered or Remembered())
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    tables = open_tables(Folder(path.parent), path.name, findings)[0]
    findings.saw(tables)
    found = [(table, reader.find_truths(table, findings)) for table in tables]
    labelled = [(table, truths) for table, truths in found if truths]
    if len(labelled) != 1:
        raise DataError(
            f"{path.name} needs one table with a column 'label' and a column for each class. Name "
            "the column of true classes with --label-column, and pass --task multilabel if an "
            f"image may have several. {' '.join(findings.tables_seen)}"
        )
    table, truths = labelled[0]
    try:
        source = reader.read(table, truths, findings, classes, kind, kind_if_unclear)
    except DataError as error:
        if path.name in str(error)[: len(path.name) + 3]:
            raise
        raise DataError(
            f"{path.name}{',' if str(error).startswith('line ') else ':'} {error}"
        ) from None
    findings.check_flags()
    is_named = request.normal or "label_column" in findings.flags_used
    if not is_named and len(source) >= FEWEST_TO_DOUBT and source.right.all():
        findings.stop_unless_meant(
            "no wrong row",
            f"In every row, '{table.header[truths[0]]}' is the class with the top score, so it may "
            f"be the model's own answer. Name the truth with --label-column. {table.describe()}",
        )
    return source


def read_rows(
    table: Table,
    findings: Findings,
    truths: list[int],
    classes: Sequence[str],
    read_scores: Callable[[set[int | None]], "Scores"],
) -> ScoreSource:
    """The table's images. `read_scores` is told which columns have other roles."""
    # A column that is named for a class has no other role.
    spellings = set(map(loose_spelling, classes))
    taken = [
        *truths,
        *tag_columns(table, findings).values(),
        *(i for i, name in enumerate(table.header) if loose_spelling(name) in spellings),
    ]
    images = [
        asked_column(table, "path", findings),
        *table.usual("path", taken),
        *table.usual("id", taken),
    ]
    image = next((index for index in images if index is not None), None)
    draw, model = (next(iter(table.usual(role, taken)), None) for role in ("draw", "model"))
    (roles,) = Roles.of_all(findings, [(table, image, taken)])
    if model is not None and len(set(table.cells(model))) > 1:
        raise DataError(f"It holds several models ({some(sorted(set(table.cells(model))))}).")
    used = {*truths, image, draw, model, roles.split, roles.group, roles.sampling}
    found = read_scores(used.union(roles.tags.values()))
    ids = [""] * len(table.lines) if image is None else table.cells(image)
    ids = ["" if cell in NO_VALUE else clean_text(cell) for cell in ids]
    rows = np.arange(len(ids))[:, None]
    if draw is not None:
        rows = _rows_by_image(ids, table.cells(draw), found.labels, table.lines)
    first, details = rows[:, 0].tolist(), list(roles.rows())
    lines, splits, groups, reviewed, parts, studies = zip(
        *(details[row] for row in first), strict=True
    )
    if any(studies):
        raise DataError("Only a model that takes images can have studies; use --group-column.")
    findings.check_tags(parts)
    notes = roles.describe(
        {"labels": truths, found.meaning: found.columns, "ids": [image], "draws": [draw]}
    )
    named_rows = list(filter(None, (ids[row] for row in first)))
    if len(set(named_rows)) < len(named_rows):
        notes.append(
            f"{len(named_rows):,} rows have {len(set(named_rows)):,} ids, and each id counts as "
            "one image. If another column names the images, pass --path-column."
        )
    return ScoreSource(
        found.classes,
        [ids[row] or f"line {table.lines[row]}" for row in first],
        found.labels[first],
        np.array(splits, dtype=np.int8),
        list(groups),
        np.array(reviewed, dtype=bool),
        _no_image,
        classes_fixed=True,
        notes=[*notes, *findings.notes],
        reading=findings.to_remember,
        parts=parts,
        tag_names=findings.request.tag_names,
        kind=found.kind,
        probabilities=found.values[rows],
        lines=list(lines),
        ids=[ids[row] for row in first],
    )


class Scores(NamedTuple):
    """A table's columns of scores, what they are in words, and each row's scores and label."""

    columns: list[int]
    meaning: str
    kind: Kind
    classes: tuple[str, ...]
    values: Floats
    labels: Indices


def read_numbers(table: Table, columns: list[int]) -> Floats:
    numbers = array("d")
    for line, cells in table.rows():
        row = [kinds.number(cells[index]) for index in columns]
        if any(map(math.isnan, row)):
            index = columns[int(np.isnan(row).argmax())]
            content = (
                f"holds {cells[index][:40]!r}, which is no number" if cells[index] else "is empty"
            )
            raise DataError(f"line {line}: '{table.header[index]}' {content}.")
        numbers.extend(row)
    return np.frombuffer(numbers).reshape(-1, len(columns))


def _rows_by_image(
    ids: list[str], draws: list[str], labels: Indices, lines: Sequence[int]
) -> Indices:
    """(N, T): the rows that hold each image's draws."""
    by_id: dict[str, dict[str, int]] = {}
    for row, (name, draw) in enumerate(zip(ids, draws, strict=True)):
        if not name:
            raise DataError(
                f"line {lines[row]}: a draw needs an 'id' that says which image it is of."
            )
        own = by_id.setdefault(name, {})
        if own.setdefault(draw, row) != row:
            raise DataError(f"line {lines[row]}: '{name}' has the draw '{draw}' twice.")
        if labels[row] != labels[next(iter(own.values()))]:
            raise DataError(f"line {lines[row]}: '{name}' had another label before.")
    usual = Counter(map(len, by_id.values())).most_common(1)[0][0]
    for name, own in by_id.items():
        if len(own) != usual:
            line = lines[min(own.values())]
            raise DataError(f"line {line}: '{name}' has {len(own)} draws, and most have {usual}.")
    return np.array([list(own.values()) for own in by_id.values()])


def _no_image(row: int) -> ImageInput:
    raise ImageError("A table of scores holds no images.")
