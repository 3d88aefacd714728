"""An evaluation in plain words, for the report, the terminal and the model card."""

from collections.abc import Mapping

from demur.core.stats import STATUS_WORDS, Status
from demur_training.calibration.promises import Promise
from demur_training.reports.metrics import Metrics
from demur_training.reports.outcomes import PolicyOutcome, SetOutcome
from demur_training.tasks.classification.gains import Gain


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
    start = f"{STATUS_WORDS[promise.status]}: the promise that {promise.text}."
    if promise.rate is None:
        return f"{start} No image here tests it."
    found = (
        f"{start} {promise.failures:,} of {promise.trials:,} ({promise.rate:.2%}) went against it, "
        f"and it allows {promise.promised * 100:g}%."
    )
    if promise.status == "undecided":
        return f"{found} These images are too few to tell that from chance."
    return found


def withdrawal(metrics: Metrics) -> str | None:
    """What the test images cost a bundle, if they broke a promise of its own report."""
    names = [name for name, outcome in metrics.policies.items() if outcome.is_withdrawn]
    if not names:
        return None
    return (
        f"The test images broke a promise, so these are stored as not certified and refer every "
        f"image: {', '.join(names)}. Calibrate on a random sample of the images that the model "
        "will see."
    )


def warning_lines(metrics: Metrics) -> list[str]:
    """How a command ends if a promise is broken, or if the default refers every image."""
    if withdrawn := withdrawal(metrics):
        return [withdrawn]
    if broken := [name for name, outcome in metrics.policies.items() if outcome.broken]:
        return [
            f"These images broke the promise of {', '.join(broken)}. Before the model answers "
            "such images, calibrate it on a random sample of them."
        ]
    if metrics.default.threshold is None:
        return [f"The default policy is {metrics.default_policy}. {metrics.default.description}"]
    return []


def status(outcome: PolicyOutcome) -> Status | None:
    """The worst of a policy's promises, if it makes any."""
    found = {promise.status for promise in outcome.promises}
    worst_first: tuple[Status, ...] = ("broken", "undecided", "kept")
    return next((name for name in worst_first if name in found), None)


def status_words(outcome: PolicyOutcome) -> str:
    worst = status(outcome)
    if outcome.is_withdrawn and worst != "broken":
        return "Withdrawn"
    return STATUS_WORDS[worst] if worst else "None made"


def missed(outcome: PolicyOutcome, label: str) -> str:
    found = outcome.by_class[label]
    count = round((found.wrongly_accepted or 0) * found.images)
    rate = f" ({found.wrongly_accepted:.1%})" if found.images else ""
    return (
        f"{count:,} of the {found.images:,} '{label}' images{rate} are accepted as something else."
    )


def worst_class(outcome: PolicyOutcome) -> str:
    label, found = max(outcome.by_class.items(), key=lambda item: item[1].wrongly_accepted or 0)
    if not found.wrongly_accepted:
        return "No image was wrongly accepted."
    return f"The worst class is '{label}': {missed(outcome, label)}"


def set_verdict(sets: SetOutcome) -> str:
    shares = ", ".join(
        f"{found.coverage.value:.1%} of {part} images" for part, found in sets.by_decision.items()
    )
    return f"The prediction set held the true class for {shares}."


def gain_verdict(gains: Mapping[str, Gain]) -> str:
    if any(gain.difference.low is None for gain in gains.values()):
        return "There are too few images to compare the draws with one plain pass."
    better = [name for name, gain in gains.items() if gain.difference.below_zero]
    worse = [name for name, gain in gains.items() if gain.difference.above_zero]
    start = "The draws earn nothing here: no figure is better than one plain pass's, beyond chance."
    if better:
        start = f"The draws beat one plain pass, beyond chance, in {', '.join(better)}."
    return f"{start} They are worse in {', '.join(worse)}." if worse else start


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
    figure, value = next(iter(metrics.overall.items()))
    lines = [f"{metrics.model}: {figure} {value}. {headline(metrics)}"]
    for name, outcome in metrics.policies.items():
        shown = outcome.promises if name == metrics.default_policy else outcome.broken
        lines += [f"{name}: {verdict(promise)}" for promise in shown]
    return lines + metrics.remarks + metrics.notes
