"""Reading a table of scores: a `label` column, and a column for each class."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from demur.core.arrays import Floats, Indices
from demur.core.errors import DataError
from demur_training.data.files import TABLE_ENDINGS, Folder
from demur_training.data.names import (
    NO_VALUE,
    check_distinct,
    clean_text,
    loose_spelling,
    split_mentioned,
)
from demur_training.data.request import DataRequest, some
from demur_training.data.scores import values as kinds
from demur_training.data.scores.columns import ClassColumns, find_classes, find_role, find_roles
from demur_training.data.scores.values import Kind, number
from demur_training.data.splits import Split
from demur_training.data.table_formats import Record, Sheet, read_sheets
from demur_training.data.tables import ROWS_SAMPLED


@dataclass(frozen=True)
class ScoreTable:
    """One entry an image. With a `draw` column, an image has several of the file's rows."""

    classes: tuple[str, ...]
    kind: Kind
    # (N, T, K)
    probabilities: Floats
    labels: Indices
    lines: Indices
    # Empty text where the table gives none.
    ids: list[str]
    groups: list[str]
    splits: list[Split]
    reviewed: list[bool]
    notes: list[str]


@dataclass(frozen=True)
class _Grid:
    header: list[str]
    label: int
    rows: Callable[[], Iterator[Record]]


class _RowError(DataError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLE_ENDINGS) and not Path(path).is_dir()


def read_scores(
    request: DataRequest,
    classes: Sequence[str] | None = None,
    kind: Kind | None = None,
    kind_if_unclear: Kind | None = None,
) -> ScoreTable:
    """`classes` and `kind` are read from the table unless they are given."""
    path = Path(request.paths[0])
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    sheets = read_sheets(Folder(path.parent), path.name, request.encoding)
    try:
        return _read(_find_grid(sheets, request), request, classes, kind, kind_if_unclear)
    except DataError as error:
        if str(error).startswith(path.name):
            raise
        mark = "," if isinstance(error, _RowError) else ":"
        raise DataError(f"{path.name}{mark} {error}") from None


def _find_grid(sheets: list[Sheet], request: DataRequest) -> _Grid:
    grids = [grid for sheet in sheets if (grid := _grid_of(sheet, request))]
    if len(grids) > 1:
        raise DataError("Several sheets have a label column; save the one that is meant alone.")
    if not grids:
        raise DataError(
            f"There is no header with the column '{request.label_column or 'label'}' and a column "
            "for each class. Name the column of true classes with --label-column."
        )
    return grids[0]


def _grid_of(sheet: Sheet, request: DataRequest) -> _Grid | None:
    """The rows below the first line that names a label column, under the delimiter that fits."""
    for delimiter, records in sheet.readings.items():
        head: list[Record] = []
        with suppress(DataError):  # Under a wrong delimiter, a quote can run on.
            head.extend(islice(records(), ROWS_SAMPLED))
        widths = Counter(len(cells) for _, cells in head)
        for line, cells in head:
            # A title is words with spaces between them, and one of them may be "label".
            is_wide = len(cells) > 1 and (delimiter != " " or widths[len(cells)] > 1)
            if is_wide and (label := find_role(cells, "label", request)) is not None:
                return _Grid(cells, label, partial(_rows_below, records, line, cells, delimiter))
    return None


def _rows_below(
    records: Callable[[], Iterator[Record]], start: int, header: list[str], delimiter: str
) -> Iterator[Record]:
    for line, cells in records():
        if line <= start or cells == header or (len(cells) == 1 and cells[0].startswith("#")):
            continue
        if len(cells) > len(header) and delimiter:
            raise _RowError(line, f"{len(cells)} cells under {len(header)} column names.")
        yield line, cells + [""] * (len(header) - len(cells))


def _read(
    grid: _Grid,
    request: DataRequest,
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> ScoreTable:
    header = grid.header
    labels = Counter(clean_text(cells[grid.label]) for _, cells in grid.rows())
    if not (labels := Counter({name: count for name, count in labels.items() if name})):
        raise DataError("No row has a label.")
    step = max(1, labels.total() // ROWS_SAMPLED)
    sample = [cells for _, cells in islice(grid.rows(), 0, None, step)]
    roles = find_roles(header, grid.label, list(known or labels), request)
    found = find_classes(header, sample, labels, list(roles.values()), known)
    check_distinct(found.classes)
    names = [header[index] for index in found.columns]

    lines, numbers = array("q"), array("d")
    texts: dict[str, list[str]] = {role: [] for role in roles}
    for line, cells in grid.rows():
        row = [number(cells[index]) for index in found.columns]
        if any(map(math.isnan, row)):
            index = found.columns[int(np.isnan(row).argmax())]
            content = (
                f"holds {cells[index][:40]!r}, which is no number" if cells[index] else "is empty"
            )
            raise _RowError(line, f"'{header[index]}' {content}.")
        lines.append(line)
        numbers.extend(row)
        for role, index in roles.items():
            texts[role].append(clean_text(cells[index]))
    if len(models := sorted(set(texts.get("model", ())))) > 1:
        raise DataError(f"It holds several models ({some(models)}); give a table of one.")

    values = np.frombuffer(numbers).reshape(len(lines), -1)
    if kind is None and all("logit" in name.casefold() for name in names):
        kind = "logits"
    kind = _checked_kind(values, names, lines, kind, kind_if_unclear)
    classes = tuple(known or found.classes)
    probabilities = kinds.as_probabilities(values, kind)
    if classes != found.classes:
        probabilities = probabilities[:, ::-1]
    label_numbers = _label_numbers(texts["label"], lines, classes, is_ordered=known is not None)
    ids, groups, splits, sampling = (
        ["" if cell in NO_VALUE else cell for cell in texts.get(role, [""] * len(lines))]
        for role in ("path", "group", "split", "sampling")
    )
    images = _rows_by_image(ids, texts.get("draw"), label_numbers, lines)
    first = images[:, 0].tolist()
    return ScoreTable(
        classes,
        kind,
        probabilities[images],
        label_numbers[first],
        np.array(lines)[first],
        [ids[row] for row in first],
        [groups[row] for row in first],
        [_split(splits[row], lines[row]) for row in first],
        [sampling[row].casefold() == "reviewed" for row in first],
        _describe(header, roles, found, kind),
    )


def _checked_kind(
    values: Floats,
    columns: list[str],
    lines: Sequence[int],
    given: Kind | None,
    if_unclear: Kind | None,
) -> Kind:
    """What the values are, once every row has been found to be that."""
    settled = given or kinds.plain_kind(values) or if_unclear
    kind = settled or "probabilities"
    if len(faulty := np.flatnonzero(~kinds.valid_rows(values, kind))) == 0:
        return kind
    others = f" ({len(faulty) - 1:,} more rows are like it)" if len(faulty) > 1 else ""
    advice = ""
    if not settled:
        advice = " If they are logits or percentages, say so with --values when importing."
    fault = kinds.fault(values[faulty[0]], kind, columns)
    raise _RowError(lines[faulty[0]], f"these are no {kind}: {fault}{others}.{advice}")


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
            raise _RowError(line, f"the label {cause}.{advice}")
    return np.array([index[spellings[label]] for label in labels], dtype=np.int64)


def _rows_by_image(
    ids: list[str], draws: list[str] | None, labels: Indices, lines: Sequence[int]
) -> Indices:
    """(N, T): the rows that hold each image's draws."""
    if draws is None:
        return np.arange(len(ids))[:, None]
    by_id: dict[str, dict[str, int]] = {}
    for row, (name, draw) in enumerate(zip(ids, draws, strict=True)):
        if not name:
            raise _RowError(lines[row], "a draw needs an 'id' that says which image it is of.")
        own = by_id.setdefault(name, {})
        if own.setdefault(draw, row) != row:
            raise _RowError(lines[row], f"'{name}' has the draw '{draw}' twice.")
        if labels[row] != labels[next(iter(own.values()))]:
            raise _RowError(lines[row], f"'{name}' had another label before.")
    usual = Counter(map(len, by_id.values())).most_common(1)[0][0]
    for name, own in by_id.items():
        if len(own) != usual:
            message = f"'{name}' has {len(own)} draws, and most images have {usual}."
            raise _RowError(lines[min(own.values())], message)
    return np.array([list(own.values()) for own in by_id.values()])


def _split(cell: str, line: int) -> Split:
    if (split := split_mentioned(cell) if cell else Split.UNASSIGNED) is None:
        raise _RowError(
            line,
            f"the split {cell[:40]!r} is none of train, validation, calibration and test; "
            "--split-column none ignores the column.",
        )
    return split


def _describe(
    header: list[str], roles: dict[str, int], found: ClassColumns, kind: Kind
) -> list[str]:
    def quoted(columns: Sequence[int]) -> str:
        return some([f"'{header[index]}'" for index in columns], 6)

    scores = f"The {kind} of {len(found.classes):,} classes are read from {quoted(found.columns)}."
    if len(found.columns) == 1:
        scores = f"The {kind} of '{found.classes[1]}' are read from {quoted(found.columns)}."
    others = ", ".join(f"{role} from {quoted([index])}" for role, index in roles.items())
    used = {*found.columns, *roles.values()}
    ignored = [index for index, name in enumerate(header) if name and index not in used]
    return [scores, f"Also read: {others}." + (f" Ignored: {quoted(ignored)}." if ignored else "")]
