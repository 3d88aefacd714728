"""An evaluation in plain words, for the report, the terminal and the model card."""

from dataclasses import replace

from demur.core.stats import STATUS_WORDS, Status
from demur_training.calibration.promises import Promise
from demur_training.reports.metrics import Metrics
from demur_training.reports.outcomes import PartOutcome, PolicyOutcome

UNCHECKED = "Certified on these images"


def headline(metrics: Metrics) -> str:
    outcome = metrics.default
    start = f"Under {metrics.default_policy}, the model"
    costs = f" {outcome.costs.describe()}" if outcome.costs else ""
    if outcome.error_among_accepted is None:
        return f"{start} refers all {metrics.images:,} images.{costs}"
    return (
        f"{start} handles {outcome.accepted:.1%} of {metrics.images:,} images alone, and "
        f"{outcome.error_among_accepted:.2%} of those are wrong.{costs}"
    )


def _is_unchecked(promise: Promise) -> bool:
    return promise.rests_on_these and promise.status != "broken"


def verdict(promise: Promise) -> str:
    words = UNCHECKED if _is_unchecked(promise) else STATUS_WORDS[promise.status]
    start = f"{words}: the promise that {promise.text}."
    if promise.rate is None:
        return f"{start} No image here tests it."
    found = (
        f"{start} {promise.failures:,} of {promise.trials:,} ({promise.rate:.2%}) went against it, "
        f"and it allows {promise.promised * 100:g}%."
    )
    if promise.status == "undecided" and not promise.rests_on_these:
        return f"{found} On this many images, chance alone could explain the gap."
    return found


def withdrawal(metrics: Metrics) -> str | None:
    """What the test images cost a bundle, if they broke a promise of its own report."""
    names = [name for name, outcome in metrics.policies.items() if outcome.is_withdrawn]
    parts = [
        f"{name} for {part}"
        for name, outcome in metrics.policies.items()
        for part in outcome.withdrawn_parts
    ]
    losses = []
    if names:
        losses.append(
            f"these are stored as not certified and refer every image: {', '.join(names)}"
        )
    if parts:
        losses.append(f"these start held: {'; '.join(parts)}")
    if not losses:
        return None
    return (
        f"The test images broke a promise, so {'; and '.join(losses)}. Calibrate on a random "
        "sample of the images that the model will see."
    )


def warning_lines(metrics: Metrics) -> list[str]:
    """How a command ends if a promise is broken, or if the default refers every image."""
    withdrawn = withdrawal(metrics)
    if withdrawn:
        return [withdrawn]
    broken = [name for name, outcome in metrics.policies.items() if outcome.broken]
    if broken:
        return [
            f"These images broke the promise of {', '.join(broken)}. Before the model answers "
            "such images, calibrate it on a random sample of them."
        ]
    if metrics.default.threshold is None or (metrics.default.tags and not metrics.default.accepted):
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
    if worst and all(map(_is_unchecked, outcome.promises)):
        return UNCHECKED
    return STATUS_WORDS[worst] if worst else "None made"


def part_rows(metrics: Metrics) -> list[tuple[str, str, PartOutcome, str]]:
    """Each part under the default and under any policy with tags, with its promise's status."""
    rows = []
    for name, outcome in metrics.policies.items():
        if outcome.tags or name == metrics.default_policy:
            for tags, part in outcome.parts.items():
                promises = [promise for promise in outcome.promises if promise.part == tags]
                words = status_words(replace(outcome, threshold=part.threshold, promises=promises))
                is_held = part.threshold is None and outcome.threshold is not None
                if is_held:
                    words = f"{words}; starts held" if promises else "Starts held"
                rows.append((name, tags, part, words))
    return rows


def summary_lines(metrics: Metrics) -> list[str]:
    figure, value = next(iter(metrics.overall.items()))
    lines = [f"{metrics.model}: {figure} {value}. {headline(metrics)}"]
    for name, outcome in metrics.policies.items():
        shown = outcome.promises if name == metrics.default_policy else outcome.broken
        lines += [f"{name}: {verdict(promise)}" for promise in shown]
        if outcome.costs and name != metrics.default_policy:
            lines.append(f"{name}: {outcome.costs.describe()}")
    held = [tags for tags, part in metrics.default.parts.items() if part.threshold is None]
    if held and metrics.default.threshold is not None:
        lines.append(f"{metrics.default_policy}: these start held: {'; '.join(held)}.")
    return lines + metrics.remarks + metrics.notes
