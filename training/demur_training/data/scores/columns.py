"""Deciding which columns of a table of scores are the classes, and what the others hold."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demur.core.errors import DataError, OptionError
from demur_training.data.names import clean_text, folded, loose_spelling, squashed
from demur_training.data.request import NO_COLUMN, DataRequest, some
from demur_training.data.scores.values import number, plain_kind
from demur_training.data.tables import column_called, usual_columns

ROLES = ("label", "path", "group", "split", "sampling", "draw", "model")
# Beside the names that any table may use.
MORE_SPELLINGS = {
    "label": "ytrue truelabel trueclass truth actual y",
    "path": "id imageid reference name",
    "draw": "draw",
    "model": "model",
}
SCORE_WORD = r"p|probs?|probas?|probability|probabilities|logits?|scores?|\.?pred"
# As in `p_cat`, `P(cat)` and `cat_prob`.
CLASS_IN_NAME = (
    re.compile(rf"(?P<word>{SCORE_WORD})[ _.:-]+(?P<name>.+)", re.IGNORECASE),
    re.compile(rf"(?P<word>{SCORE_WORD}) ?[(\[](?P<name>.+)[)\]]", re.IGNORECASE),
    re.compile(rf"(?P<word>{SCORE_WORD})(?P<name>\d+)", re.IGNORECASE),
    re.compile(rf"(?P<name>.+?)[ _.:-]+(?P<word>{SCORE_WORD})", re.IGNORECASE),
)
LONE_SCORE = re.compile(r"(y|pred|predicted)?(p|prob|proba|probability|logit|score)")
NO_CLASS = re.compile(r"|unnamed\d+|index|row|fold|y?pred|prediction|predicted|confidence|correct")
NO_AND_YES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"))


@dataclass(frozen=True)
class ClassColumns:
    classes: tuple[str, ...]
    # One for each class, or a single one for the second of two.
    columns: list[int]


def find_role(
    header: list[str], role: str, request: DataRequest, not_these: Sequence[int] = ()
) -> int | None:
    """The column that a flag names for this role, or else the one with a usual name."""
    if (asked := request.column(role)) == NO_COLUMN:
        return None
    if asked:
        return column_called(header, asked)
    free = ["" if index in not_these else name for index, name in enumerate(header)]
    found = [] if role in ("draw", "model") else usual_columns(free, role)
    # `usual_columns` takes `p.lot` for `lot`, but here that is the score of a class.
    found = [index for index in found if not CLASS_IN_NAME[0].fullmatch(header[index])]
    for spelling in MORE_SPELLINGS.get(role, "").split():
        found = found or [index for index, name in enumerate(free) if squashed(name) == spelling]
    if len(found) > 1 and role != "path":
        raise DataError(
            f"Both '{header[found[0]]}' and '{header[found[1]]}' could be the {role} column; "
            f"choose with --{role}-column."
        )
    return found[0] if found else None


def find_roles(
    header: list[str], label: int, classes: Sequence[str], request: DataRequest
) -> dict[str, int]:
    """The column of each role that the table has. One that is named for a class has no role."""
    names = set(map(loose_spelling, classes))
    taken = [label, *(i for i, name in enumerate(header) if loose_spelling(name) in names)]
    roles = {"label": label}
    for role in ROLES[1:]:
        if (index := find_role(header, role, request, taken)) is not None:
            roles[role] = index
        elif (asked := request.column(role)) not in (None, NO_COLUMN):
            raise OptionError(f"--{role}-column: there is no column '{asked}'.")
    return roles


def find_classes(
    header: list[str],
    sample: list[list[str]],
    labels: Counter[str],
    used: Sequence[int],
    known: Sequence[str] | None,
) -> ClassColumns:
    """`sample` is some rows, `used` the columns with other roles, `known` a model's classes."""
    free = {index: clean_text(name) for index, name in enumerate(header) if index not in used}
    wanted = set(map(loose_spelling, known or labels))
    numbers = set(map(str, range(len(known or ()))))

    def matches(named: dict[int, str]) -> tuple[int, bool]:
        spellings = set(map(loose_spelling, named.values()))
        return len(spellings & wanted), bool(numbers) and spellings >= numbers

    # The first of the best: so `p_cat` wins over `logit_cat`, and both over `cat`.
    named = max([*_named_with_a_word(free), free], key=matches)
    if known and matches(named)[0] < len(known) and matches(named)[1]:
        by_number = {index: loose_spelling(name) for index, name in named.items()}
        named = {index: known[int(name)] for index, name in by_number.items() if name in numbers}
    elif named is free:
        named = _plain_class_columns(free, wanted, sample, is_complete=known is not None)
    if not named:
        named = _lone_score(free, sample, list(known or labels), is_ordered=known is not None)
    if twice := [name for name, count in Counter(named.values()).items() if count > 1]:
        raise DataError(f"Two columns are named for the class '{twice[0]}'.")
    if known:
        return _in_order(named, known)
    if len(named) > 1:
        return ClassColumns(tuple(named.values()), list(named))
    ((column, name),) = named.items()
    by_count = [label for label, _ in labels.most_common()]
    same = [label for label in by_count if loose_spelling(label) == loose_spelling(name)]
    if not (others := [label for label in by_count if label not in same]):
        raise DataError(f"Every label is '{name}'; name both classes with --classes.")
    return ClassColumns((others[0], same[0] if same else name), [column])


def _named_with_a_word(free: dict[int, str]) -> list[dict[int, str]]:
    """For each word such as `p` or `logit`, the class that each of its columns names."""
    by_word: dict[str, dict[int, str]] = {}
    for index, name in free.items():
        if match := next(filter(None, (form.fullmatch(name) for form in CLASS_IN_NAME)), None):
            by_word.setdefault(folded(match["word"]), {})[index] = match["name"]
    return [by_word[word] for word in sorted(by_word, key=lambda word: "logit" in word)]


def _plain_class_columns(
    free: dict[int, str], wanted: set[str], sample: list[list[str]], *, is_complete: bool
) -> dict[int, str]:
    """The columns named for a wanted class, and those of classes that no row has as its label."""
    sure = [index for index, name in free.items() if loose_spelling(name) in wanted]
    values = {index: np.array([number(row[index]) for row in sample]) for index in free}
    numeric = [
        index
        for index, name in free.items()
        if index in sure
        or not (NO_CLASS.fullmatch(squashed(name)) or np.isnan(values[index]).mean() > 0.5)
    ]
    if not sure:
        return (
            {index: free[index] for index in numeric}
            if not is_complete and _add_up(numeric, values)
            else {}
        )
    between = [index for index in numeric if sure[0] <= index <= sure[-1]]
    for choice in (sure, numeric, between) if is_complete else (numeric, between, sure):
        if _add_up(choice, values):
            return {index: free[index] for index in choice}
    if not is_complete and len(sure) > 1 and numeric != between:
        doubtful = some([f"'{free[index]}'" for index in numeric if index not in between])
        raise DataError(
            f"No row is labelled {doubtful}, so it is unclear which columns are classes; "
            "name them with --classes."
        )
    return {index: free[index] for index in (sure if is_complete else between)}


def _add_up(columns: list[int], values: dict[int, np.ndarray]) -> bool:
    """Whether these columns together are probabilities or percentages."""
    if len(columns) < 2:
        return False
    rows = np.nan_to_num(np.column_stack([values[index] for index in columns]))
    return plain_kind(rows) in ("probabilities", "percentages")


def _lone_score(
    free: dict[int, str], sample: list[list[str]], classes: list[str], *, is_ordered: bool
) -> dict[int, str]:
    """A column such as `probability`, with the one of two classes that it must be about."""
    found = [index for index, name in free.items() if LONE_SCORE.fullmatch(squashed(name))]
    if len(found) != 1 or len(classes) != 2:
        raise DataError(
            "A model that runs elsewhere needs its scores, not images. "
            f"No column is named for a class such as '{classes[0]}' or 'p_{classes[0]}'; the "
            f"table has {some([name for name in free.values() if name] or ['only labels'], 12)}."
        )
    by_spelling = {loose_spelling(name): name for name in classes}
    yes = next((yes for no, yes in NO_AND_YES if {no, yes} == by_spelling.keys()), None)
    # It may instead be the probability of whichever class was predicted.
    is_never_low = all(0.5 <= number(row[found[0]]) <= 1 for row in sample)
    if is_never_low or not (yes or is_ordered):
        raise DataError(
            f"It is unclear which class the column '{free[found[0]]}' is about; "
            f"name it 'p_{classes[0]}' or 'p_{classes[1]}'."
        )
    return {found[0]: by_spelling[yes] if yes else classes[1]}


def _in_order(named: dict[int, str], known: Sequence[str]) -> ClassColumns:
    """Spell and order the classes as the model does, but for a lone column, whose class is last."""
    by_name = {loose_spelling(name): index for index, name in named.items()}
    spellings = [loose_spelling(name) for name in known]
    if unknown := [name for name in named.values() if loose_spelling(name) not in spellings]:
        raise DataError(
            f"The table has scores for '{unknown[0]}', a class that the model lacks; "
            f"it knows {some(list(known), 30)}."
        )
    missing = [name for name in known if loose_spelling(name) not in by_name]
    if len(known) == 2 and len(missing) == 1:
        return ClassColumns((missing[0], *(set(known) - set(missing))), list(named))
    if missing:
        raise DataError(f"There is no column for the class '{missing[0]}'.")
    return ClassColumns(tuple(known), [by_name[spelling] for spelling in spellings])
