"""Writing `report.html`, `metrics.json` and `predictions.csv`."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from demur.bundles import REPORT
from demur.offline import SCORES, as_text, replacing, write_atomically
from demur.schemas import CLASS_SCORES
from demur.stats import STATUS_WORDS, Estimate
from demur_training.evaluation import plots, summary
from demur_training.evaluation.differences import differences
from demur_training.evaluation.measure import Evaluation

METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"


def write_report(evaluations: Sequence[Evaluation], out: Path) -> None:
    """Of one bundle, or of several side by side."""
    out.mkdir(parents=True, exist_ok=True)
    measured = [asdict(evaluation.metrics) for evaluation in evaluations]
    paired = differences(evaluations)
    several = {"models": measured, "differences": [asdict(each) for each in paired]}
    document = measured[0] if len(measured) == 1 else several
    write_atomically(out / METRICS, json.dumps(document, indent=1, allow_nan=False) + "\n")
    _write_predictions(evaluations, out / PREDICTIONS)
    page = _templates().get_template("report.html").render(evaluations=evaluations, paired=paired)
    write_atomically(out / REPORT, page)


def _percent(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}%}"


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return np.format_float_positional(round(value, 6), 3, fractional=False, trim="-")


def _interval(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_number(estimate.low)} to {_number(estimate.high)}"


def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "number": _number, "interval": _interval}
    meanings = {name: score.meaning for name, score in SCORES.items()}
    environment.globals.update(plots=plots, summary=summary, MEANINGS=meanings, WORDS=STATUS_WORDS)
    return environment


def _write_predictions(evaluations: Sequence[Evaluation], path: Path) -> None:
    policies = dict.fromkeys(name for each in evaluations for name in each.bundle.policies)
    classes = dict.fromkeys(name for each in evaluations for name in each.seen.classes)
    columns = ["model", "file", "label", "prediction", "correct", "probability", *CLASS_SCORES]
    columns += ["unfamiliarity", "refer", "reasons", *(f"refer_{name}" for name in policies)]
    columns += [f"p_{name}" for name in classes]
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        for evaluation in evaluations:
            writer.writerows(_prediction_rows(evaluation))
        text.detach()


def _prediction_rows(evaluation: Evaluation) -> Iterator[dict[str, str]]:
    seen, bundle = evaluation.seen, evaluation.bundle
    served = seen.decide(bundle.policy(None)[1])
    predicted, reasons = served.predicted, served.reasons
    flags = {
        f"refer_{name}": seen.decide(policy).referred for name, policy in bundle.policies.items()
    }
    flags |= {"refer": served.referred, "correct": ~seen.task.is_wrong(predicted, seen.labels)}
    numbers = {f"p_{name}": seen.summary.mean[:, k] for k, name in enumerate(seen.classes)}
    numbers |= {str(name): values for name, values in seen.summary.scores.items()}
    numbers["probability"] = seen.summary.mean[np.arange(len(seen)), predicted]
    if seen.unfamiliarity is not None:
        numbers["unfamiliarity"] = seen.unfamiliarity
    for row, file in enumerate(evaluation.files):
        yield {
            "model": as_text(evaluation.metrics.model),
            "file": as_text(file),
            "label": as_text(seen.classes[seen.labels[row]]),
            "prediction": as_text(seen.classes[predicted[row]]),
            "reasons": " ".join(reason for reason, holds in reasons.items() if holds[row]),
            # R and pandas both read these as booleans.
            **{name: "TRUE" if values[row] else "FALSE" for name, values in flags.items()},
            **{name: f"{v[row]:.9g}" for name, v in numbers.items() if np.isfinite(v[row])},
        }
