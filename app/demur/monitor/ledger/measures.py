"""What an entry counts as. Every running count is a sum of these.

An image counts once in most measures, under the key of all its classes. Those that go by a single
class say so, and an image with several findings counts in them once for each.
"""

from collections.abc import Sequence
from enum import StrEnum

from demur.core.labels import as_key, classes_in
from demur.monitor.ledger.entries import AGREEING, LedgerEntry


class Measure(StrEnum):
    # The flow of work, counted in the hour when it happens.
    ACCEPTED = "accepted"
    REFERRED = "referred"
    BACKLOG_CHANGE = "backlog_change"
    ANSWERED = "answered"
    WAITED_MS = "waited_ms"
    # The referred images that came during a hold.
    HELD = "held"
    # Checked answers that went out alone, by their chance of a check, in the hour when they came.
    FOUND_RIGHT = "found_right"
    FOUND_WRONG = "found_wrong"
    # Cases with two readers, by what the policy decided, in the hour when they came.
    READERS_AGREE = "readers_agree"
    READERS_DIFFER = "readers_differ"

    # The rest are counted on the day when the image came, and by the model's class if at all.
    # The policy's own decisions, without those that an outage made untypical.
    POLICY_ACCEPTED = "policy_accepted"
    POLICY_REFERRED = "policy_referred"
    # Outside the random sample. Counted only for groups.
    UNSAMPLED = "unsampled"

    # Each audit of the random sample is one of these five.
    AUDIT_OPEN = "audit_open"
    AUDIT_DELETED = "audit_deleted"
    AUDIT_RIGHT = "audit_right"
    AUDIT_WRONG = "audit_wrong"
    AUDIT_UNUSABLE = "audit_unusable"
    # Some of those are also one of these three.
    AUDIT_DISPUTED = "audit_disputed"
    AUDIT_CONTESTED = "audit_contested"
    AUDIT_PROMPTED = "audit_prompted"
    # Referrals of the random sample that have no verdict.
    REFERRAL_OPEN = "referral_open"
    REFERRAL_DELETED = "referral_deleted"
    # The random sample by each single true class: all of it, and what was accepted without it.
    TRUE = "true"
    MISSED = "missed"
    # The random sample by whether its prediction sets or intervals held the truth.
    COVERED = "covered"
    UNCOVERED = "uncovered"

    # All referrals that have a verdict.
    REFERRAL_RIGHT = "referral_right"
    REFERRAL_WRONG = "referral_wrong"
    # Truth about accepted images outside the random sample. The last goes by single true classes.
    LATE_RIGHT = "late_right"
    LATE_WRONG = "late_wrong"
    LATE_UNUSABLE = "late_unusable"
    LATE_MISSED = "late_missed"
    # By each single class that an answer was right to have, though it was wrong as a whole.
    AUDIT_PARTLY_RIGHT = "audit_partly_right"
    REFERRAL_PARTLY_RIGHT = "referral_partly_right"
    LATE_PARTLY_RIGHT = "late_partly_right"
    # Every image that the lottery sent to a person, by what came of it.
    CHECKED = "checked"
    # By the usual audit rate: the answers given alone. By their own chance: the audits among
    # those that are wrong, or that confirm nothing as yet.
    ALONE = "alone"
    SUSPECT = "suspect"
    # The verdicts on cases that are still stored, by their true class.
    TEACHING = "teaching"
    KEPT_APART = "kept_apart"
    KEPT_APART_WITHOUT_TRUTH = "kept_apart_without_truth"
    WITHOUT_CLASS = "without_class"
    # The answers given alone that a person is to check.
    AUDITED = "audited"
    # Wrong answers by the key of the true classes that they lack. For the audits, their chance and
    # a space come before it.
    ALONE_LACKING = "alone_lacking"
    REFERRAL_LACKING = "referral_lacking"
    # Verdicts and their time on the day when they were given, by the doublings of a millisecond.
    TIMED = "timed"
    TIMED_MS = "timed_ms"


class GroupMeasure(StrEnum):
    """How each image of a named group stands now."""

    ACCEPTED = "accepted"
    REVIEWED = "reviewed"
    NONE_OF_THESE = "none_of_these"
    UNUSABLE = "unusable"
    OPEN = "open"
    DELETED = "deleted"
    # These are among the accepted ones.
    OPEN_AUDITS = "open_audits"


ACCEPTED, REFERRED = "accepted", "referred"
IMAGES = (Measure.ACCEPTED, Measure.REFERRED)
FLOW = (
    *(Measure.ACCEPTED, Measure.REFERRED),
    *(Measure.BACKLOG_CHANGE, Measure.ANSWERED, Measure.WAITED_MS),
    *(Measure.HELD, Measure.FOUND_RIGHT, Measure.FOUND_WRONG),
)
# Each measure with its class, which is empty if it has none.
Measures = Sequence[tuple[str, str]]


def sample_measures(entry: LedgerEntry, true_class: str | None) -> Measures:
    """What it adds to the evidence about promises."""
    if not (entry.sampled and entry.is_under_promise):
        return []
    kinds = _audit_kinds(entry) if entry.went_out_alone else _unanswered_referral(entry)
    measures = [(kind, entry.predicted) for kind in kinds]
    measures += [(Measure.TRUE, label) for label in classes_in(true_class or "")]
    if entry.went_out_alone and entry.result == "wrong":
        measures += _each_true_class(entry, true_class, Measure.AUDIT_PARTLY_RIGHT, Measure.MISSED)
    if entry.covered is not None:
        measures.append((Measure.COVERED if entry.covered else Measure.UNCOVERED, ""))
    return measures


def _each_true_class(
    entry: LedgerEntry, true_class: str | None, found: Measure, missed: Measure
) -> list[tuple[Measure, str]]:
    """For a wrong answer: one of the two measures for each class of the truth."""
    said = classes_in(entry.predicted)
    return [(found if label in said else missed, label) for label in classes_in(true_class or "")]


def _audit_kinds(entry: LedgerEntry) -> list[Measure]:
    kinds = {
        Measure.AUDIT_OPEN: entry.state == "open",
        Measure.AUDIT_DELETED: entry.state == "deleted",
        Measure.AUDIT_RIGHT: entry.result in AGREEING,
        Measure.AUDIT_WRONG: entry.result == "wrong",
        Measure.AUDIT_UNUSABLE: entry.result == "unusable",
        Measure.AUDIT_DISPUTED: entry.state == "disputed",
        Measure.AUDIT_CONTESTED: entry.result == "contested",
        Measure.AUDIT_PROMPTED: entry.result == "prompted",
    }
    return [kind for kind, holds in kinds.items() if holds]


def _unanswered_referral(entry: LedgerEntry) -> list[Measure]:
    if entry.state == "open":
        return [Measure.REFERRAL_OPEN]
    return [Measure.REFERRAL_DELETED] if entry.state == "deleted" else []


def guard_measures(entry: LedgerEntry) -> Measures:
    if entry.guard is None:
        return []
    measures: list[tuple[str, str]] = []
    if entry.checked:
        measures.append((Measure.CHECKED, entry.result or entry.state))
    if entry.went_out_alone:
        measures.append((Measure.ALONE, repr(float(entry.sample_rate))))
        if entry.checked and entry.result != "right":
            measures.append((Measure.SUSPECT, repr(float(entry.audit_rate))))
    return measures


def cost_measures(entry: LedgerEntry, true_class: str | None) -> Measures:
    if entry.guard is None or (entry.went_out_alone and not entry.checked):
        return []
    audited = [(Measure.AUDITED, "")] if entry.went_out_alone else []
    if entry.result != "wrong":
        return audited
    lacking = as_key(tuple(set(classes_in(true_class or "")) - set(classes_in(entry.predicted))))
    if entry.went_out_alone:
        return [*audited, (Measure.ALONE_LACKING, f"{float(entry.audit_rate)!r} {lacking}")]
    return [(Measure.REFERRAL_LACKING, lacking)]


def hourly_measures(entry: LedgerEntry) -> Measures:
    """What it adds to the plot of errors and holds."""
    if entry.guard == "held":
        return [(Measure.HELD, "")]
    if entry.guard is None or not (entry.went_out_alone and entry.checked):
        return []
    chance = repr(float(entry.audit_rate))
    if entry.result == "wrong":
        return [(Measure.FOUND_WRONG, chance)]
    return [(Measure.FOUND_RIGHT, chance)] if entry.result in AGREEING else []


def verdict_measures(entry: LedgerEntry, true_class: str | None) -> Measures:
    """What its truth adds to the counts that are not about the random sample."""
    if entry.outcome is None:
        return []
    measures = _stored_verdict(entry, true_class) if entry.case_id else []
    if not entry.went_out_alone:
        if entry.result in AGREEING:
            measures.append((Measure.REFERRAL_RIGHT, entry.predicted))
        elif entry.result == "wrong":
            measures.append((Measure.REFERRAL_WRONG, entry.predicted))
            found = set(classes_in(entry.predicted)) & set(classes_in(true_class or ""))
            measures += [(Measure.REFERRAL_PARTLY_RIGHT, label) for label in found]
    elif not entry.sampled:
        measures += _late_label(entry, true_class)
    return measures


def _stored_verdict(entry: LedgerEntry, true_class: str | None) -> list[tuple[str, str]]:
    if entry.outcome == "label":
        return [(Measure.KEPT_APART if entry.kept_apart else Measure.TEACHING, true_class or "")]
    measures: list[tuple[str, str]] = []
    if entry.kept_apart:
        measures.append((Measure.KEPT_APART_WITHOUT_TRUTH, ""))
    if entry.outcome == "none_of_these":
        measures.append((Measure.WITHOUT_CLASS, ""))
    return measures


def _late_label(entry: LedgerEntry, true_class: str | None) -> Measures:
    if entry.result == "right":
        return [(Measure.LATE_RIGHT, entry.predicted)]
    if entry.result == "unusable":
        return [(Measure.LATE_UNUSABLE, entry.predicted)]
    if entry.result == "wrong":
        each = _each_true_class(entry, true_class, Measure.LATE_PARTLY_RIGHT, Measure.LATE_MISSED)
        return [(Measure.LATE_WRONG, entry.predicted), *each]
    return []


def group_measures(entry: LedgerEntry, true_class: str | None) -> Measures:
    """A disputed audit still waits here, so that no second reviewer sees the first verdict."""
    if entry.state == "closed":
        if entry.outcome == "label":
            return [(GroupMeasure.REVIEWED, true_class or "")]
        return [(GroupMeasure(str(entry.outcome)), "")]
    if not entry.went_out_alone:
        return [(GroupMeasure.OPEN if entry.is_waiting else GroupMeasure.DELETED, "")]
    waiting = [(GroupMeasure.OPEN_AUDITS, entry.predicted)] if entry.is_waiting else []
    return [(GroupMeasure.ACCEPTED, entry.predicted), *waiting]
