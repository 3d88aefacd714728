"""Which columns of a table of scores are the classes, and what kind of numbers they hold."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from demur.cells import clean_text, folded, loose_spelling, some, squashed
from demur.core.arrays import Flags, Floats
from demur.core.errors import DataError
from demur.runtime.draws.given import are_probabilities, decimals_of
from demur.tables import Table
from demur.tasks.classification import softmax

Kind = Literal["probabilities", "percentages", "logits", "anomaly scores"]

SCORE_WORD = r"p|probs?|probas?|probability|probabilities|logits?|scores?|\.?pred"
# As in `p_cat`, `P(cat)` and `cat_prob`.
CLASS_IN_NAME = (
    re.compile(rf"(?P<word>{SCORE_WORD})[ _.:-]+(?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<word>{SCORE_WORD}) ?[(\[](?P<name>.+)[)\]]", re.IGNORECASE),
    re.compile(rf"(?P<word>{SCORE_WORD})(?P<name>\d+)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+?)[ _.:-]+(?P<word>{SCORE_WORD})", re.IGNORECASE),
)
LONE_SCORE = re.compile(r"(y|pred|predicted)?(p|prob|proba|probability|logit|score)")
ANOMALY_SCORE = re.compile(r".*(scores?|distance)|anomaly")
# What programs write beside the scores, also after a word such as `pred`.
NO_CLASS = re.compile(r"|index|row|fold|y?pred|prediction|predicted|confidence|correct|class|label")
NO_AND_YES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))


def find_classes(
    table: Table, used: Collection[int | None], classes: Sequence[str], *, are_known: bool
) -> dict[int, str]:
    """The class of each column of scores. `classes` are a model's, or else the table's labels."""
    wanted = {loose_spelling(name): name for name in classes}
    # R's read.csv spells `hex bolt` as `hex.bolt`, and `1` as `X1`.
    in_r = {re.sub(r"^(?=\d)", "X", re.sub(r"\W", ".", name)): name for name in classes}
    by_word: dict[str, dict[int, str]] = {}
    for index, heading in enumerate(map(clean_text, table.header)):
        match = next(filter(None, (form.fullmatch(heading) for form in CLASS_IN_NAME)), None)
        has_other_job = LONE_SCORE.fullmatch(squashed(heading)) or NO_CLASS.fullmatch(
            squashed(heading)
        )
        for word, name in [("", heading), *([(match["word"], match["name"])] if match else [])]:
            name = in_r.get(name, name) if len(in_r) == len(classes) else name
            is_other = has_other_job or NO_CLASS.fullmatch(squashed(name))
            is_class = loose_spelling(name) in wanted or not is_other
            if is_class and index not in used:
                by_word.setdefault(folded(word), {})[index] = name
    numbers = [str(number) for number in range(len(classes))] if are_known else []

    def fit(word: str) -> tuple[int, bool, bool, bool]:
        """So `p_cat` wins over `logit_cat`, and both over `cat`."""
        spellings = set(map(loose_spelling, by_word[word].values()))
        are_numbered = bool(numbers) and spellings.issuperset(numbers)
        return len(spellings & wanted.keys()), are_numbered, bool(word), "logit" not in word

    word = max(by_word, key=fit, default=None)
    named = {} if word is None else by_word[word]
    if word is not None and fit(word)[0] < len(classes) and fit(word)[1]:
        by_number = {index: loose_spelling(name) for index, name in named.items()}
        named = {i: classes[int(name)] for i, name in by_number.items() if name in numbers}
    elif not word:
        named = _plain_class_columns(table, named, wanted, are_known=are_known)
    named = named or _lone_score(table, used, classes, is_ordered=are_known)
    name, count = Counter(named.values()).most_common(1)[0]
    if count > 1:
        raise DataError(f"Two columns are named for the class '{name}'.")
    return named


def _plain_class_columns(
    table: Table, free: dict[int, str], wanted: Collection[str], *, are_known: bool
) -> dict[int, str]:
    """The columns named for a wanted class, and those of classes that no row has as its label."""
    values = {index: np.array([number(row[index]) for row in table.sample]) for index in free}
    sure = [index for index, name in free.items() if loose_spelling(name) in wanted]
    numeric = [index for index in free if index in sure or np.isnan(values[index]).mean() <= 0.5]
    between = [index for index in numeric if sure and sure[0] <= index <= sure[-1]]
    for choice in (sure, numeric) if are_known else (numeric, between, sure):
        rows = np.nan_to_num([values[index] for index in choice]).T
        if len(choice) > 1 and plain_kind(rows) in ("probabilities", "percentages"):
            return {index: free[index] for index in choice}
    if not are_known and len(sure) > 1 and numeric != between:
        doubtful = some([f"'{free[index]}'" for index in numeric if index not in between])
        raise DataError(
            f"No row is labelled {doubtful}, so it is unclear which columns are classes; "
            "name them with --classes."
        )
    return {index: free[index] for index in (sure if are_known else between)}


def _lone_score(
    table: Table, used: Collection[int | None], classes: Sequence[str], *, is_ordered: bool
) -> dict[int, str]:
    """A column such as `probability`, with the one of two classes that it must be about."""
    found = [i for i, name in enumerate(table.header) if LONE_SCORE.fullmatch(squashed(name))]
    if len(found) != 1 or found[0] in used or len(classes) != 2:
        raise DataError(
            f"No column is named for a class such as '{classes[0]}' or 'p_{classes[0]}'. Give each "
            f"class a column of its scores, with one number in a cell. {table.describe()}"
        )
    by_spelling = {loose_spelling(name): name for name in classes}
    yes = next((yes for no, yes in NO_AND_YES if {no, yes} == by_spelling.keys()), None)
    # It may instead be the probability of whichever class was predicted.
    is_never_low = all(0.5 <= number(cell) <= 1 for cell in table.cells(found[0]))
    if is_never_low or not (yes or is_ordered):
        raise DataError(
            f"It is unclear which class the column '{table.header[found[0]]}' is about; "
            f"name it 'p_{classes[0]}' or 'p_{classes[1]}'."
        )
    return {found[0]: by_spelling[yes] if yes else classes[1]}


def find_anomaly_score(table: Table, used: Collection[int | None]) -> int:
    """The one column whose name ends in `score` or `distance`, or is `anomaly`."""
    names = {i: squashed(name) for i, name in enumerate(table.header) if i not in used}
    found = [index for index, name in names.items() if ANOMALY_SCORE.fullmatch(name)]
    if len(found) != 1:
        raise DataError(
            "With --normal, one column and no other must have a name such as 'score' or "
            f"'anomaly_score'. {table.describe()}"
        )
    return found[0]


def number(cell: str) -> float:
    """NaN for what is no number. A comma is a decimal mark, since no score reaches thousands."""
    try:
        return float(cell)
    except ValueError:
        plain = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
    except ValueError:
        return math.nan


def usual_decimals(rows: Floats) -> int:
    """How many decimals the table was written with. A few rows with more do not count."""
    return int(np.quantile(decimals_of(rows), 0.9, method="lower"))


def valid_rows(values: Floats, kind: Kind) -> Flags:
    if kind == "logits":
        # Minus infinity is the logarithm of a probability of 0.
        return np.asarray(np.isfinite(values.max(axis=1)) | (values.shape[1] == 1))
    rows = as_probabilities(values, kind)
    return are_probabilities(rows, usual_decimals(rows))


def plain_kind(values: Floats) -> Kind | None:
    """What most of (N, K) rows evidently are, or None if they could be several things."""
    is_lone = values.shape[1] == 1
    share = valid_rows(values, "probabilities").mean()
    # Any number between 0 and 1 passes as a lone probability, as many a logit would.
    if share > (0.9 if is_lone else 0.5):
        return "probabilities"
    if not is_lone and valid_rows(values, "percentages").mean() > 0.5:
        return "percentages"
    has_negatives = (values < 0).any(axis=1).mean() > 0.1
    if is_lone:
        return "logits" if has_negatives and share < 0.5 else None
    # Logits seldom sum to 1. Rows that do, with negative values, are faulty probabilities.
    sum_to_one = abs(values.clip(-1e9, 1e9).sum(axis=1) - 1) < 0.01
    is_outside = ((values < 0) | (values > 1)).any(axis=1)
    return "logits" if has_negatives and is_outside.mean() > 0.5 > 5 * sum_to_one.mean() else None


def as_probabilities(values: Floats, kind: Kind) -> Floats:
    """A column for each class. A lone column is about the second of two."""
    is_lone = values.shape[1] == 1
    if kind == "logits":
        return softmax(
            np.hstack([np.zeros_like(values), values.clip(-700, 700)]) if is_lone else values
        )
    shares = values / 100 if kind == "percentages" else values
    return np.hstack([1 - shares, shares]) if is_lone else shares
