"""A script that runs commands on what was stored, and reads their output."""

import csv
import hashlib
import io
import json
from pathlib import Path

from tests.releases.running import demur

from .steady import FRESH, steady


def run(service):
    images, database = service.release / "images", service.database
    table = demur(
        *("predict", images / "red.png", images / "noise.png"),
        *("--model-store", service.scratch / "models", "--model", "colours"),
        DEMUR_PREDICT_FORMAT="csv",
    )
    lines = demur(
        *("predict", images / "grey.png", service.release / "release.json"),
        *("--url", service.url, "--no-queue", "--format", "jsonl"),
        DEMUR_API_KEY=service.secrets["keys"]["line-4"],
        status=1,
    )
    out = service.scratch / "reviewed"
    demur("cases", "export", "--out", out, "--database", database)
    exported = rows((out / "labels.csv").read_text(encoding="utf-8-sig"))
    keys = demur("keys", "list", DEMUR_DATABASE=database).splitlines()[1:]
    return {
        "predict as csv": [unplaced(row) for row in rows(table)],
        "predict by url": [
            steady(unplaced(json.loads(each)), FRESH) for each in lines.splitlines()
        ],
        "cases export": [
            row | {"image": hashlib.sha256((out / row["path"]).read_bytes()).hexdigest()}
            for row in exported
        ],
        "keys list": [line.split()[:2] for line in keys],
    }


def rows(text):
    return [
        {column: number_or_text(cell) for column, cell in row.items()}
        for row in csv.DictReader(io.StringIO(text))
    ]


def number_or_text(cell):
    try:
        return float(cell) if "." in cell or "e-" in cell else cell
    except ValueError:
        return cell


def unplaced(row):
    return row | {"file": Path(row["file"]).name}
