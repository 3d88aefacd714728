"""An evaluation in plain words, for the report, the terminal and the model card."""

from demur_training.evaluation.measure import Metrics
from demur_training.evaluation.promises import PolicyOutcome, Promise


def headline(metrics: Metrics) -> str:
    outcome = metrics.default
    start = f"Under {metrics.default_policy}, the model"
    if outcome.error_among_accepted is None:
        return f"{start} refers all {metrics.images:,} images."
    return (
        f"{start} handles {outcome.accepted:.1%} of {metrics.images:,} images alone, and "
        f"{outcome.error_among_accepted:.2%} of those are wrong."
    )


def verdict(promise: Promise) -> str:
    if promise.rate is None:
        return f"No image here tests the promise that {promise.text}."
    found = f"{promise.failures:,} of {promise.trials:,} ({promise.rate:.2%})"
    if promise.status == "broken":
        return (
            f"The promise that {promise.text} was BROKEN: {found}, and at least "
            f"{promise.lower_bound:.2%} with 95% confidence."
        )
    if promise.status == "within chance":
        return f"The promise that {promise.text} was exceeded, but within chance: {found}."
    return f"The promise that {promise.text} was kept: {found}."


def status(outcome: PolicyOutcome) -> str:
    """The worst of a policy's promises."""
    found = {promise.status for promise in outcome.promises}
    worst_first = ("broken", "within chance", "untested", "kept")
    return next((name for name in worst_first if name in found), "none made")


def softmax_verdict(metrics: Metrics) -> str:
    if all(selection.aurc_over_baseline.high is None for selection in metrics.selection.values()):
        return "There are too few images to compare the scores with the plain softmax."
    better = [name for name, selection in metrics.selection.items() if selection.beats_baseline]
    if not better:
        return "No score beats the plain softmax at putting errors last, beyond chance."
    return (
        f"These beat the plain softmax at putting errors last, beyond chance: {', '.join(better)}."
    )


def summary_lines(metrics: Metrics) -> list[str]:
    lines = [f"{metrics.model}: accuracy {metrics.accuracy:.2%}. {headline(metrics)}"]
    for name, outcome in metrics.policies.items():
        shown = outcome.promises if name == metrics.default_policy else outcome.broken
        lines += [f"{name}: {verdict(promise)}" for promise in shown]
    return lines + metrics.notes
