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
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from demur.cells import NO_VALUE, clean_text, loose_spelling, some
from demur.core.anomaly_scale import AnomalyScale
from demur.core.arrays import Flags, Floats, Indices
from demur.core.errors import DataError, ImageError
from demur.images import ImageInput
from demur.runtime.draws.given import FULL_DECIMALS, describe_fault, normalise
from demur.tables import Table
from demur_training.data import score_columns as kinds
from demur_training.data.dataset import Dataset
from demur_training.data.files import TABLE_ENDINGS, Folder
from demur_training.data.good_parts import GOOD, two_classes
from demur_training.data.history import Fingerprints, History
from demur_training.data.label_tables import (
    Roles,
    asked_column,
    find_column,
    open_tables,
    tag_columns,
)
from demur_training.data.request import DataRequest, Findings, Remembered
from demur_training.data.score_columns import Kind
from demur_training.data.source import Source, check_distinct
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

    kind: Kind
    # (N, T, K). Anomaly scores stay as they are, in (N, 1, 1), until `load` is given their scale.
    probabilities: Floats
    lines: list[int]
    # Empty text where the table gives none.
    ids: list[str]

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
        # Rows are one image only if they have one id.
        pictures = find_clusters(fingerprints, self.ids)
        return Dataset(
            source,
            np.arange(len(source)),
            normalise(scale.probabilities(values[..., 0]) if scale else values),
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


def read_scores(
    request: DataRequest,
    classes: Sequence[str] | None = None,
    kind: Kind | None = None,
    kind_if_unclear: Kind | None = None,
    remembered: Remembered | None = None,
) -> ScoreSource:
    """`classes` and `kind` are read from the table unless they are given."""
    path, findings = Path(request.paths[0]), Findings(request, remembered or Remembered())
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    tables = open_tables(Folder(path.parent), path.name, findings)[0]
    findings.saw(tables)
    labelled = []
    for table in tables:
        label = find_column(table, "label", findings, tag_columns(table, findings).values())
        label = table.called("y") if label is None else label
        labelled += [] if label is None else [(table, label)]
    if len(labelled) != 1:
        raise DataError(
            f"{path.name} needs one table with a column 'label' and a column for each class. Name "
            f"the column of true classes with --label-column. {' '.join(findings.tables_seen)}"
        )
    try:
        source = _read(*labelled[0], findings, classes, kind, kind_if_unclear)
    except DataError as error:
        if path.name in str(error)[: len(path.name) + 3]:
            raise
        raise DataError(
            f"{path.name}{',' if str(error).startswith('line ') else ':'} {error}"
        ) from None
    findings.check_flags()
    if request.normal:
        return source
    is_top = source.probabilities.mean(axis=1).argmax(axis=1) == source.labels
    if (
        is_top.all()
        and len(source) >= FEWEST_TO_DOUBT
        and "label_column" not in findings.flags_used
    ):
        table, label = labelled[0]
        findings.stop_unless_meant(
            "no wrong row",
            f"In every row, '{table.header[label]}' is the class with the top score, so it may be "
            f"the model's own answer. Name the truth with --label-column. {table.describe()}",
        )
    return source


def _read(
    table: Table,
    label: int,
    findings: Findings,
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> ScoreSource:
    labels = list(map(clean_text, table.cells(label)))
    by_count = [name for name, _ in Counter(filter(None, labels)).most_common()]
    if not by_count:
        raise DataError("No row has a label.")
    # A column that is named for a class has no other role.
    spellings = set(map(loose_spelling, known or by_count))
    taken = [
        label,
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
    used = {
        label,
        image,
        draw,
        model,
        roles.split,
        roles.group,
        roles.sampling,
        *roles.tags.values(),
    }
    normal = findings.request.normal
    if normal and draw is not None:
        raise DataError("With --normal, an image has one score and no draws.")
    if normal:
        found = _anomaly_scores(table, used, labels, known or two_classes(tuple(by_count), normal))
    else:
        named = kinds.find_classes(table, used, known or by_count, are_known=known is not None)
        own, columns = _in_order(named, known, by_count)
        found = _class_scores(table, labels, own, columns, known, kind, kind_if_unclear)
    classes, numbers = found.classes, found.labels
    ids = [""] * len(labels) if image is None else table.cells(image)
    ids = ["" if cell in NO_VALUE else clean_text(cell) for cell in ids]
    rows = np.arange(len(ids))[:, None]
    if draw is not None:
        rows = _rows_by_image(ids, table.cells(draw), numbers, table.lines)
    first, details = rows[:, 0].tolist(), list(roles.rows())
    lines, splits, groups, reviewed, parts, studies = zip(
        *(details[row] for row in first), strict=True
    )
    if any(studies):
        raise DataError("Only a model that takes images can have studies; use --group-column.")
    findings.check_tags(parts)
    notes = roles.describe(
        {"labels": [label], found.meaning: found.columns, "ids": [image], "draws": [draw]}
    )
    named_rows = list(filter(None, (ids[row] for row in first)))
    if len(set(named_rows)) < len(named_rows):
        notes.append(
            f"{len(named_rows):,} rows have {len(set(named_rows)):,} ids, and each id counts as "
            "one image. If another column names the images, pass --path-column."
        )
    return ScoreSource(
        classes,
        [ids[row] or f"line {table.lines[row]}" for row in first],
        numbers[first],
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


class _Scores(NamedTuple):
    """A table's columns of scores, what they are in words, and each row's scores and label."""

    columns: list[int]
    meaning: str
    kind: Kind
    classes: tuple[str, ...]
    values: Floats
    labels: Indices


def _class_scores(
    table: Table,
    labels: list[str],
    own: tuple[str, ...],
    columns: list[int],
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> _Scores:
    check_distinct(own)
    values = _numbers(table, columns)
    if kind is None and all("logit" in table.header[index].casefold() for index in columns):
        kind = "logits"
    kind = _checked_kind(
        table, values, columns, kind or kinds.plain_kind(values) or kind_if_unclear
    )
    classes = tuple(known or own)
    probabilities = kinds.as_probabilities(values, kind)[:, :: 1 if classes == own else -1]
    numbers = _label_numbers(labels, table.lines, classes, is_ordered=known is not None)
    meaning = f"the {kind} of '{own[1]}'" if len(columns) == 1 else kind
    return _Scores(columns, meaning, kind, classes, probabilities, numbers)


def _anomaly_scores(
    table: Table, used: set[int | None], labels: list[str], classes: Sequence[str]
) -> _Scores:
    """Every label but the first of the two `classes` is a defect."""
    columns = [kinds.find_anomaly_score(table, used)]
    values = _numbers(table, columns)
    for line, label, (value,) in zip(table.lines, labels, values.tolist(), strict=True):
        if not label or math.isinf(value):
            raise DataError(
                f"line {line}: the {'score is infinite' if label else 'label is empty'}."
            )
    is_defect = [loose_spelling(label) != loose_spelling(classes[GOOD]) for label in labels]
    numbers = np.array(is_defect, dtype=np.int64)
    return _Scores(columns, "anomaly scores", "anomaly scores", tuple(classes), values, numbers)


def _in_order(
    named: dict[int, str], known: Sequence[str] | None, labels: list[str]
) -> tuple[tuple[str, ...], list[int]]:
    """The classes, spelt and ordered as a model's, and their columns. A lone one is the last's."""
    if not known and len(named) > 1:
        return tuple(named.values()), list(named)
    columns = {loose_spelling(name): index for index, name in named.items()}
    classes = {loose_spelling(name): name for name in reversed(known or [*labels, *named.values()])}
    for name in named.values():
        if loose_spelling(name) not in classes:
            raise DataError(
                f"The table has scores for '{name}', a class that the model lacks; "
                f"it knows {some(known or (), 30)}."
            )
    missing = [name for name in known or labels if loose_spelling(name) not in columns]
    if len(named) == 1 and missing and len(known or "12") == 2:
        return (missing[0], classes[min(columns)]), list(named)
    if missing:
        raise DataError(f"There is no column for the class '{missing[0]}'.")
    if not known:
        raise DataError(f"Every label is '{labels[0]}'; name both classes with --classes.")
    return tuple(known), [columns[loose_spelling(name)] for name in known]


def _numbers(table: Table, columns: list[int]) -> Floats:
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


def _checked_kind(table: Table, values: Floats, columns: list[int], settled: Kind | None) -> Kind:
    """What the values are, once every row has been found to be that."""
    kind = settled or "probabilities"
    faulty = np.flatnonzero(~kinds.valid_rows(values, kind))
    if len(faulty) == 0:
        return kind
    row, names = values[faulty[0]], [table.header[index] for index in columns]
    if kind == "percentages":
        fault = f"as shares of 100, {describe_fault(row / 100, names)}"
    else:
        fault = "the largest is infinite" if kind == "logits" else describe_fault(row, names)
    others = f" ({len(faulty) - 1:,} more rows are like it)" if len(faulty) > 1 else ""
    advice = "" if settled else " If they are logits or percentages, say so with --values."
    raise DataError(f"line {table.lines[faulty[0]]}: these are no {kind}: {fault}{others}.{advice}")


def _label_numbers(
    labels: list[str], lines: Sequence[int], classes: Sequence[str], *, is_ordered: bool
) -> Indices:
    """Labels may be the numbers of the classes, once the user has said what their order is."""
    index = {loose_spelling(name): number for number, name in enumerate(classes)}
    spellings = {label: loose_spelling(label) for label in set(labels)}
    by_number = {str(number): number for number in range(len(classes))}
    are_numbers = set(spellings.values()) <= by_number.keys() - index.keys()
    if are_numbers and is_ordered:
        index = by_number
    for line, label in zip(lines, labels, strict=True):
        if spellings[label] not in index:
            named = some(list(classes), 12)
            cause = f"{label[:80]!r} is none of the classes {named}" if label else "is empty"
            advice = " To number them from 0, give their order as --classes." if are_numbers else ""
            raise DataError(f"line {line}: the label {cause}.{advice}")
    return np.array([index[spellings[label]] for label in labels], dtype=np.int64)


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
