"""A table's scores as those of classes, or as raw anomaly scores."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from demur.cells import clean_text, loose_spelling, some
from demur.core.arrays import Floats, Indices
from demur.core.errors import DataError
from demur.runtime.draws.given import describe_fault
from demur.tables import Table
from demur_training.data import score_columns as kinds
from demur_training.data.good_parts import GOOD, two_classes
from demur_training.data.label_tables import find_column, tag_columns
from demur_training.data.request import Findings
from demur_training.data.score_columns import Kind
from demur_training.data.score_tables import (
    ScoreReader,
    Scores,
    ScoreSource,
    read_numbers,
    read_rows,
)
from demur_training.data.source import check_distinct
from demur_training.data.ticks import looks_like_several

SEVERAL = " For several findings, pass --task multilabel."


def find_label(table: Table, findings: Findings) -> list[int]:
    label = find_column(table, "label", findings, tag_columns(table, findings).values())
    label = table.called("y") if label is None else label
    return [] if label is None else [label]


def read_table(
    table: Table,
    truths: list[int],
    findings: Findings,
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> ScoreSource:
    labels, normal = list(map(clean_text, table.cells(truths[0]))), findings.request.normal
    by_count = [name for name, _ in Counter(filter(None, labels)).most_common()]
    if not by_count:
        raise DataError("No row has a label.")

    def read_scores(used: set[int | None]) -> Scores:
        if normal and used.intersection(table.usual("draw")):
            raise DataError("With --normal, an image has one score and no draws.")
        if normal:
            classes = known or two_classes(tuple(by_count), normal)
            return _anomaly_scores(table, used, labels, classes)
        named = kinds.find_classes(table, used, known or by_count, are_known=known is not None)
        own, columns = _in_order(named, known, by_count)
        return _class_scores(table, labels, own, columns, known, kind, kind_if_unclear)

    return read_rows(table, findings, truths, known or by_count, read_scores)


def _class_scores(
    table: Table,
    labels: list[str],
    own: tuple[str, ...],
    columns: list[int],
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> Scores:
    check_distinct(own)
    values = read_numbers(table, columns)
    if kind is None and all("logit" in table.header[index].casefold() for index in columns):
        kind = "logits"
    kind = _checked_kind(
        table, values, columns, kind or kinds.plain_kind(values) or kind_if_unclear
    )
    classes = tuple(known or own)
    probabilities = kinds.as_probabilities(values, kind)[:, :: 1 if classes == own else -1]
    numbers = _label_numbers(labels, table.lines, classes, is_ordered=known is not None)
    meaning = f"the {kind} of '{own[1]}'" if len(columns) == 1 else kind
    return Scores(columns, meaning, kind, classes, probabilities, numbers)


def _anomaly_scores(
    table: Table, used: set[int | None], labels: list[str], classes: Sequence[str]
) -> Scores:
    """Every label but the first of the two `classes` is a defect."""
    columns = [kinds.find_anomaly_score(table, used)]
    values = read_numbers(table, columns)
    for line, label, (value,) in zip(table.lines, labels, values.tolist(), strict=True):
        if not label or math.isinf(value):
            raise DataError(
                f"line {line}: the {'score is infinite' if label else 'label is empty'}."
            )
    is_defect = [loose_spelling(label) != loose_spelling(classes[GOOD]) for label in labels]
    numbers = np.array(is_defect, dtype=np.int64)
    return Scores(columns, "anomaly scores", "anomaly scores", tuple(classes), values, numbers)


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
    advice = (
        "" if settled else f" If they are logits or percentages, say so with --values.{SEVERAL}"
    )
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
            advice = SEVERAL if not label or looks_like_several(label, classes) else advice
            raise DataError(f"line {line}: the label {cause}.{advice}")
    return np.array([index[spellings[label]] for label in labels], dtype=np.int64)


SCORE_READER = ScoreReader(find_label, read_table)
