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
        first = [answer for reviewer, answer in self.verdicts if reviewer == self.first_reviewer]
        return self.state == "closed" and first[-1] != self.predicted == self.answer

    def awaits(self, reviewer):
        return not self.deleted and self.state != "closed" and reviewer != self.first_reviewer


def count_backlog(cases):
    states = Counter(case.state for case in cases if not case.deleted)
    return {"open": states["open"], "disputed": states["disputed"]}


def count_audits(cases):
    counts = Counter()
    for case in (case for case in cases if case.audit):
        if case.state != "closed":
            counts["deleted" if case.deleted else case.state] += 1
        elif case.answer == "unusable":
            counts["unusable"] += 1
        else:
            counts.update(judged=1, wrong=case.answer != case.predicted, overturned=case.overturned)
    return +counts


def count_group(cases):
    accepted, reviewed = Counter(), Counter()
    others = dict.fromkeys((*WITHOUT_CLASS, "open", "open_audits", "deleted"), 0)
    for case in cases:
        if case.state == "closed" and case.answer in WITHOUT_CLASS:
            others[case.answer] += 1
        elif case.state == "closed":
            reviewed[case.answer] += 1
        elif case.audit:
            accepted[case.predicted] += 1
            others["open_audits"] += not case.deleted
        else:
            others["deleted" if case.deleted else "open"] += 1
    classes = {"accepted": accepted, "reviewed": reviewed, "counts": accepted + reviewed}
    return {"images": len(cases)} | classes | others
