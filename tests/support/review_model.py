"""What the review queue should hold, worked out from each case's history and nothing else.

This shares no code with the service. It is the oracle of `review_machine.py`.
"""

from collections import Counter
from dataclasses import dataclass, field

UNDO = "undo"
WITHOUT_CLASS = ("none_of_these", "unusable")


@dataclass(eq=False)
class ModelCase:
    id: str
    audit: bool
    predicted: str
    # (reviewer, answer), where an answer is a class, one of WITHOUT_CLASS, or UNDO.
    history: list = field(default_factory=list)
    holder: str | None = None
    deleted: bool = False

    @property
    def verdicts(self):
        """Those that were not undone, oldest first."""
        kept = []
        for entry in self.history:
            kept = kept[:-1] if entry[1] == UNDO else [*kept, entry]
        return kept

    @property
    def first_reviewer(self):
        return self.verdicts[0][0] if self.verdicts else None

    @property
    def answer(self):
        return self.verdicts[-1][1]

    def _state_after(self, verdicts):
        if not verdicts:
            return "open"
        alone = len({reviewer for reviewer, _ in verdicts}) == 1
        return (
            "disputed" if self.audit and alone and verdicts[-1][1] != self.predicted else "closed"
        )

    @property
    def state(self):
        return self._state_after(self.verdicts)

    @property
    def has_second_opinion(self):
        verdicts = self.verdicts
        return any(
            reviewer != self.first_reviewer and self._state_after(verdicts[:index]) == "disputed"
            for index, (reviewer, _) in enumerate(verdicts)
        )

    @property
    def overturned(self):
        """The model's answer holds, and yet as many reviewers last spoke against it as for it."""
        latest = [answer for answer in dict(self.verdicts).values() if answer != "unusable"]
        return self.answer == self.predicted and 2 * latest.count(self.predicted) <= len(latest)

    def awaits(self, reviewer):
        return not self.deleted and self.state != "closed" and reviewer != self.first_reviewer


def count_backlog(cases):
    states = Counter(case.state for case in cases if not case.deleted)
    return {"open": states["open"], "disputed": states["disputed"]}


def count_audits(cases):
    counts = Counter()
    for case in (case for case in cases if case.audit):
        counts["disputed"] += case.state == "disputed" and not case.deleted
        if case.state == "open":
            counts["deleted" if case.deleted else "open"] += 1
        elif case.answer == "unusable":
            counts["unusable"] += 1
        else:
            counts.update(judged=1, wrong=case.answer != case.predicted, overturned=case.overturned)
    return +counts


def count_group(cases):
    accepted, reviewed = Counter(), Counter()
    others = dict.fromkeys((*WITHOUT_CLASS, "open", "open_audits", "deleted"), 0)
    for case in cases:
        # Nobody can give a second opinion on a deleted case, so its first verdict stands.
        is_closed = case.state == "closed" or (case.deleted and case.state == "disputed")
        if is_closed and case.answer in WITHOUT_CLASS:
            others[case.answer] += 1
        elif is_closed:
            reviewed[case.answer] += 1
        elif case.audit:
            accepted[case.predicted] += 1
            others["open_audits"] += not case.deleted
        else:
            others["deleted" if case.deleted else "open"] += 1
    classes = {"accepted": accepted, "reviewed": reviewed, "counts": accepted + reviewed}
    return {"images": len(cases)} | classes | others
