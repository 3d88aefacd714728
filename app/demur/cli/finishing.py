"""How the commands that make a bundle end."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from demur.bundles.manifest import REPORT

if TYPE_CHECKING:
    from demur_training.reports.metrics import Metrics


def print_result(out: Path, metrics: "Metrics | None", *, can_be_served: bool) -> None:
    """`metrics` is None for a bundle that has no policies yet. Warnings come last, to be seen."""
    from demur_training.reports.summary import summary_lines, warning_lines

    if metrics is None:
        print(f"Wrote {out}. It refers everything until `demur calibrate` gives it a policy.")
    else:
        print(*summary_lines(metrics), sep="\n")
    if (out / REPORT).exists():
        print(f"Report: {out / REPORT}")
    if can_be_served:
        print(f"Serve it with: demur serve --model-store {shlex.quote(str(out))}")
    for line in warning_lines(metrics) if metrics else ():
        print(line)
