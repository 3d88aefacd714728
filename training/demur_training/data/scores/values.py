"""Turning a table's numbers into probabilities, whether they are those, percentages or logits."""

import math
from typing import Literal

import numpy as np

from demur.core.arrays import Flags, Floats
from demur.runtime.draws.given import are_probabilities, decimals_of, describe_fault
from demur.tasks.classification import softmax

Kind = Literal["probabilities", "percentages", "logits"]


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


def fault(row: Floats, kind: Kind, columns: list[str]) -> str:
    """Why `valid_rows` refused this row, whose values are under those column names."""
    if kind == "logits":
        return "the largest is infinite"
    if kind == "percentages":
        return f"as shares of 100, {describe_fault(row / 100, columns)}"
    return describe_fault(row, columns)
