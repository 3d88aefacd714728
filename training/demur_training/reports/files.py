"""Writing `report.html`, `metrics.json` and `predictions.csv`."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import BaseModel

from demur.bundles import METRICS, REPORT
from demur.core.costs import money, saving
from demur.core.files import replacing, write_atomically
from demur.core.stats import STATUS_WORDS, Estimate
from demur.core.tags import tags_of
from demur.tables import as_text
from demur_training.reports import plots, summary
from demur_training.reports.differences import differences
from demur_training.reports.metrics import Columns, Evaluation, TaskPage

PREDICTIONS = "predictions.csv"


def write_report(evaluations: Sequence[Evaluation], out: Path) -> None:
    """Write the three files for one bundle, or for several side by side."""
    out.mkdir(parents=True, exist_ok=True)
    measured = [asdict(evaluation.metrics) for evaluation in evaluations]
    paired = differences(evaluations)
    several = {"models": measured, "differences": [asdict(each) for each in paired]}
    document = measured[0] if len(measured) == 1 else several
    text = json.dumps(document, indent=1, allow_nan=False, default=BaseModel.model_dump)
    write_atomically(out / METRICS, text + "\n")
    _write_predictions(evaluations, out / PREDICTIONS)
    template = _templates(evaluations[0].metrics.page).get_template("report.html")
    write_atomically(out / REPORT, template.render(evaluations=evaluations, paired=paired))


def _percent(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}%}"


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return np.format_float_positional(round(value, 6), 3, fractional=False, trim="-")


def _interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_number(estimate.low)} to {_number(estimate.high)}"


def _templates(page: TaskPage) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([Path(__file__).with_name("templates"), page.templates]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "number": _number, "interval": _interval}
    environment.filters |= {"money": money, "saving": saving}
    task = {function.__name__: function for function in page.functions}
    environment.globals.update(plots=plots, summary=summary, task=task, WORDS=STATUS_WORDS)
    return environment


def _write_predictions(evaluations: Sequence[Evaluation], path: Path) -> None:
    tables = [_prediction_columns(evaluation) for evaluation in evaluations]
    # Part by part, so that a policy or class that only one model has stays with its like.
    names = dict.fromkeys(n for parts in zip(*tables, strict=True) for part in parts for n in part)
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.DictWriter(text, names, lineterminator="\n")
        writer.writeheader()
        for evaluation, parts in zip(evaluations, tables, strict=True):
            writer.writerows(
                {name: _cell(values[row]) for part in parts for name, values in part.items()}
                for row in range(len(evaluation.seen))
            )
        text.detach()


def _prediction_columns(evaluation: Evaluation) -> list[Columns]:
    seen, bundle, images = evaluation.seen, evaluation.bundle, len(evaluation.seen)
    served, (answers, details, by_class) = seen.decide(bundle.policy(None)[1]), evaluation.columns
    reasons = [
        " ".join(reason for reason, holds in served.reasons.items() if holds[row])
        for row in range(images)
    ]
    return [
        {"model": [as_text(evaluation.metrics.model)] * images},
        {"file": [as_text(file) for file in evaluation.files]} | _tag_columns(evaluation),
        answers | {"correct": ~seen.judge(served.predicted)} | details,
        {str(name): values for name, values in seen.summary.scores.items()},
        {"unfamiliarity": [""] * images if seen.unfamiliarity is None else seen.unfamiliarity},
        {"refer": served.referred, "reasons": reasons},
        {f"refer_{name}": seen.decide(each).referred for name, each in bundle.policies.items()},
        by_class,
    ]


def _tag_columns(evaluation: Evaluation) -> Columns:
    parts = evaluation.seen.parts
    tags = [] if parts is None else [tags_of(part) for part in parts]
    names = sorted({name for each in tags for name in each})
    return {f"tag:{name}": [as_text(each.get(name, "")) for each in tags] for name in names}


def _cell(value: str | np.bool_ | float) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, np.bool_):
        # R and pandas both read these as booleans.
        return "TRUE" if value else "FALSE"
    return f"{value:.9g}" if math.isfinite(value) else ""
