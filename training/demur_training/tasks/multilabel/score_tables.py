"""What a model that runs elsewhere said of each finding, beside the true findings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.special import expit

from demur.cells import clean_text, loose_spelling, some
from demur.core.arrays import Flags, Floats
from demur.core.errors import DataError
from demur.runtime.draws.given import LEAST_TOLERANCE
from demur.tables import Table
from demur.tasks.multilabel import PRESENT, UNKNOWN, USUAL_CUT
from demur_training.data.label_tables import tag_columns
from demur_training.data.request import Findings
from demur_training.data.score_columns import CLASS_IN_NAME, Kind, find_classes
from demur_training.data.score_tables import (
    ScoreReader,
    Scores,
    ScoreSource,
    read_numbers,
    read_rows,
)
from demur_training.data.source import check_distinct
from demur_training.data.ticks import mark_columns, read_ticks
from demur_training.tasks.multilabel.data import FindingSource, findings_in
from demur_training.tasks.multilabel.ranking import near_chance_advice


@dataclass(frozen=True, kw_only=True)
class FindingScores(ScoreSource, FindingSource):
    from_logits: ClassVar[str] = "the sigmoid of each logit"

    @property
    def right(self) -> Flags:
        said = self.probabilities.mean(axis=1) > USUAL_CUT
        return np.asarray(((said == (self.marks == PRESENT)) | (self.marks == UNKNOWN)).all(axis=1))

    @property
    def advice(self) -> str | None:
        scores = self.probabilities.mean(axis=1)
        return near_chance_advice(self.classes, scores, self.marks, "another model's scores,")


def find_truths(table: Table, findings: Findings) -> list[int]:
    """A column of joined findings, or else those of 0 and 1 that have a column of scores."""
    asked = findings.flag("label_column", table.header)
    if asked:
        names = [asked] if table.called(asked) is not None else asked.split(",")
        columns = [index for index in map(table.called, names) if index is not None]
        findings.flags_used.update(["label_column"] if len(columns) == len(names) else [])
        return columns
    tags = tag_columns(table, findings).values()
    joined = table.usual("findings", tags) or table.usual("label", tags)
    if joined:
        return joined[:1]
    matches = (form.fullmatch(clean_text(name)) for name in table.header for form in CLASS_IN_NAME)
    scored = {loose_spelling(match["name"]) for match in matches if match}
    named = [index for index, name in enumerate(table.header) if loose_spelling(name) in scored]
    return mark_columns(table, named)


def read_table(
    table: Table,
    truths: list[int],
    findings: Findings,
    known: Sequence[str] | None,
    kind: Kind | None,
    kind_if_unclear: Kind | None,
) -> ScoreSource:
    cells = read_ticks(table, truths)
    if None in cells:
        raise DataError(f"line {table.lines[cells.index(None)]}: it has no label.")
    ticks = dict(zip(table.lines, filter(None, cells), strict=True))
    labelled = findings_in(ticks.values(), findings)
    if not (known or labelled):
        raise DataError("No row has a finding; name them with --classes.")

    def read_scores(used: set[int | None]) -> Scores:
        named = find_classes(table, used, known or labelled, are_known=known is not None)
        columns = {loose_spelling(name): index for index, name in named.items()}
        # A finding that no row has is known only from its column.
        spelt = {loose_spelling(name): name for name in (*named.values(), *labelled)}
        classes = tuple(known or spelt.values())
        check_distinct(classes)
        missing = [f"'{name}'" for name in classes if loose_spelling(name) not in columns]
        if missing:
            raise DataError(f"There is no column of scores for {some(missing)}.")
        chosen = [columns[loose_spelling(name)] for name in classes]
        values = read_numbers(table, chosen)
        found = kind or _plain_kind(table, chosen, values) or kind_if_unclear or "probabilities"
        numbers = {each: number for number, each in enumerate(set(ticks.values()))}
        labels = np.array([numbers[each] for each in ticks.values()])
        return Scores(chosen, found, found, classes, _shares(table, chosen, values, found), labels)

    rows = read_rows(table, findings, truths, known or labelled, read_scores)
    source = FindingScores(**vars(rows))
    source = replace(source, classes=labelled, annotations=[ticks[line] for line in rows.lines])
    return source.with_classes(rows.classes)


def _plain_kind(table: Table, columns: list[int], values: Floats) -> Kind | None:
    """No sum tells these apart. Most findings are absent, and so have a negative logit."""
    is_named = all("logit" in table.header[index].casefold() for index in columns)
    return "logits" if is_named or (values < 0).mean() > 0.1 else None


def _shares(table: Table, columns: list[int], values: Floats, kind: Kind) -> Floats:
    if kind == "logits":
        return np.asarray(expit(values))
    shares = values / 100 if kind == "percentages" else values
    for row, column in np.argwhere((shares < 0) | (shares > 1 + LEAST_TOLERANCE)):
        raise DataError(
            f"line {table.lines[row]}: '{table.header[columns[column]]}' has "
            f"{values[row, column]:g}, so these are no {kind}. Say what they are with --values."
        )
    return shares


SCORE_READER = ScoreReader(find_truths, read_table)
