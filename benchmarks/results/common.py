"""What the scripts in this folder share."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from scipy import stats

from demur.bundles.bundle import Bundle
from demur.models.discovery import shipped_store

PAGE = Path("benchmarks/results/README.md")
MANUAL_PAGE = Path("docs/results.md")


def demur(*arguments):
    command = [sys.executable, "-m", "demur", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained(data, out, options):
    """The metrics of the bundle at `out`, which is trained first unless it is there."""
    if not (out / "manifest.json").exists():
        demur("train", data, "--out", out, "--no-images", *options.split())
    return json.loads((out / "metrics.json").read_text())


def evaluated(name, data, out):
    """A shipped bundle's metrics and predictions, made first unless `out` has them."""
    metrics, version = out / "metrics.json", Bundle.open(shipped_store() / name).version
    if not metrics.exists() or json.loads(metrics.read_text())["version"] != version:
        demur("evaluate", shipped_store() / name, data, "--out", out, "--no-images")
    with (out / "predictions.csv").open(newline="") as file:
        return json.loads(metrics.read_text()), list(csv.DictReader(file))


def with_interval(share, images, digits=1):
    """With its exact 95% interval."""
    low, high = stats.binomtest(round(share * images), images).proportion_ci()
    return f"{share:.{digits}%} ({100 * low:.{digits}f} to {100 * high:.{digits}f})"


def publish(name, head, rows, page=PAGE):
    """Put a table between the marks of that name in the page."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    lines.insert(1, "|---" * len(head) + "|")
    table, start, end = "\n".join(lines), f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n{table}\n{end}{rest.split(end)[1]}")
    print(table, end="\n\n", flush=True)
