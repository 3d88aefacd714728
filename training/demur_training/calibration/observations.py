"""What a model says of labelled images, through the same predictor that serves it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Answers, Flags, Floats
from demur.core.assessment import Target
from demur.core.decision import Decision, Looks, Summary, decide, failures_and_trials
from demur.core.policy import STOPPABLE, Policy, ScoreName, Stopping
from demur.core.tags import narrowed
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur.tasks.task import Sampled, Task, summarise
from demur_training.data.dataset import Dataset, Rows
from demur_training.progress import progress

SAMPLE_COUNTS = (2, 5, 10, 20, 50)


@dataclass(frozen=True)
class Observations:
    task: Task
    # The truths: class numbers, values, masks or sets of findings.
    labels: Answers
    summary: Summary
    unfamiliarity: Floats | None = None
    # The looks before the last, for each way of stopping early.
    early: dict[tuple[Stopping, ScoreName], Looks] = field(default_factory=dict)
    # Images whose truth is not known, so that every answer to them counts as wrong.
    unknown: Flags | None = None
    # How many more belong to the sample, but have no image. `take` leaves them behind.
    lost: int = 0
    # Each image's tags. None if no image has any.
    parts: NDArray[np.object_] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def is_unknown(self) -> Flags:
        return np.zeros(len(self), dtype=bool) if self.unknown is None else self.unknown

    def leaves_open(self, labels: Iterable[str]) -> Flags:
        """Whether the image has a truth, but one that leaves any of these classes open."""
        task, is_open = self.task, np.zeros(len(self), dtype=bool)
        for label in labels:
            is_open |= ~(task.has_label(self.labels, label) | task.lacks_label(self.labels, label))
        return is_open & ~self.is_unknown

    @cached_property
    def wrong(self) -> Flags:
        """Whether the model's own answers are wrong. Cached, since judging a mask is slow."""
        return self.task.is_wrong(self.summary.predicted, self.labels) | self.is_unknown

    def judge(self, answers: Answers) -> Flags:
        """Whether (N,) or (N, S) answers are wrong. A policy may give others than the model's."""
        spread = np.broadcast_arrays(answers.T, self.summary.predicted, self.labels, self.wrong)
        given, own, truths, wrong = (each.T for each in spread)
        wrong, other = wrong.copy(), given != own
        wrong[other] = self.task.is_wrong(given[other], truths[other])
        return np.asarray(wrong)

    def failures_and_trials(
        self, target: Target, accepted: Flags, answers: Answers
    ) -> tuple[Flags, Flags]:
        truths = np.broadcast_to(self.labels, answers.T.shape).T
        failures, trials = failures_and_trials(
            target, self.task, accepted, self.judge(answers), answers, truths
        )
        unknown = accepted & np.broadcast_to(self.is_unknown, answers.T.shape).T
        return failures | unknown, trials | unknown

    def looks(self, stopping: Stopping | None, score: ScoreName) -> Looks:
        final = Looks.final(self.summary, score)
        if stopping and score in STOPPABLE:
            return Looks.join([self.early[stopping, score], final], axis=1)
        return final

    def rows_by_part(self, names: Collection[str] | None = None) -> dict[str, Rows]:
        """The images of each part, going by the tags with these names, or else by all."""
        parts = [""] * len(self) if self.parts is None else self.parts.tolist()
        narrow = {part: part if names is None else narrowed(part, names) for part in set(parts)}
        rows: dict[str, list[int]] = {part: [] for part in sorted(narrow.values())}
        for row, part in enumerate(parts):
            rows[narrow[part]].append(row)
        return {part: np.array(own, dtype=np.int64) for part, own in rows.items()}

    def decide(self, policy: Policy) -> Decision:
        """What serving would have decided under this policy, before any verdict."""
        looks = self.looks(policy.stopping, policy.score)
        if not (policy.tags and policy.certified and len(self)):
            return decide(policy, looks, self.unfamiliarity, self.task)
        by_part, decisions = self.rows_by_part(policy.tags), []
        for part, rows in by_part.items():
            unfamiliarity = None if self.unfamiliarity is None else self.unfamiliarity[rows]
            own = decide(policy.for_part(part), looks.take(rows), unfamiliarity, self.task)
            decisions.append(_held_if(not policy.covers(part), own))
        return _in_order(decisions, np.argsort(np.concatenate(list(by_part.values()))))

    def take(self, index: Rows | Flags) -> "Observations":
        scores = {name: values[index] for name, values in self.summary.scores.items()}
        taken = Observations(
            self.task,
            self.labels[index],
            Summary(self.summary.predicted[index], self.summary.mean[index], scores),
            None if self.unfamiliarity is None else self.unfamiliarity[index],
            {key: looks.take(index) for key, looks in self.early.items()},
            self.is_unknown[index],
            parts=None if self.parts is None else self.parts[index],
        )
        vars(taken)["wrong"] = self.wrong[index]
        return taken


def _held_if(is_held: bool, decision: Decision) -> Decision:
    held = np.full(len(decision.referred), is_held)
    return replace(
        decision,
        referred=decision.referred | held,
        reasons={"held": held, **decision.reasons},
        accepting=decision.accepting & ~held[:, None],
    )


def _in_order(decisions: Sequence[Decision], order: Rows) -> Decision:
    """The decisions one after another, and then rearranged."""

    def joined(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(list(arrays))[order]

    reasons = decisions[0].reasons
    return Decision(
        referred=joined(each.referred for each in decisions),
        reasons={name: joined(each.reasons[name] for each in decisions) for name in reasons},
        look=joined(each.look for each in decisions),
        values=joined(each.values for each in decisions),
        predicted=joined(each.predicted for each in decisions),
        accepting=joined(each.accepting for each in decisions),
    )


class Collector:
    """Builds observations step by step, without keeping the draws."""

    def __init__(self, task: Task, stoppings: Iterable[Stopping | None] = ()) -> None:
        self._task = task
        self._summaries: list[Summary] = []
        self._unfamiliarity: list[Floats] = []
        self._early: dict[tuple[Stopping, ScoreName], list[Looks]] = {
            (stopping, score): [] for stopping in stoppings if stopping for score in STOPPABLE
        }

    def add(self, sampled: Sampled, samples: int | None = None) -> None:
        """With `samples`, count only that many of the first draws."""
        task, draws = self._task, sampled.draws
        self._summaries.append(summarise(task, draws[:, :samples]) if samples else sampled.summary)
        if sampled.unfamiliarity is not None:
            self._unfamiliarity.append(sampled.unfamiliarity)
        for (stopping, score), steps in self._early.items():
            firsts = [draws[:, :count] for count in stopping.after]
            looks = [task.early_look(stopping, score, summarise(task, d), d) for d in firsts]
            steps.append(Looks.join(looks, axis=1))

    def observations(
        self, labels: Answers, parts: NDArray[np.object_] | None = None
    ) -> Observations:
        steps = self._summaries
        summary = Summary(
            np.concatenate([step.predicted for step in steps]),
            np.concatenate([step.mean for step in steps]),
            {name: np.concatenate([s.scores[name] for s in steps]) for name in steps[0].scores},
        )
        unfamiliarity = np.concatenate(self._unfamiliarity) if self._unfamiliarity else None
        early = {key: Looks.join(looks, axis=0) for key, looks in self._early.items()}
        return Observations(self._task, labels, summary, unfamiliarity, early, parts=parts)


def sample_rows(
    predictor: Predictor,
    pixels: Any,
    rows: Rows,
    description: str,
    samples: int | None = None,
    change: Callable[[Pixels], Pixels] | None = None,
    with_plain: bool = False,
) -> Iterator[Sampled]:
    step = predictor.step_size(samples or predictor.bundle.manifest.samples)
    for start in progress(range(0, len(rows), step), description):
        some = pixels[rows[start : start + step]]
        some = change(some) if change else some
        yield from predictor.sample(some, samples, keep_draws=True, with_plain=with_plain)


def observe(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    description: str,
    samples: int | None = None,
    change: Callable[[Pixels], Pixels] | None = None,
    stoppings: Iterable[Stopping | None] = (),
) -> Observations:
    collector = Collector(predictor.task, stoppings)
    for sampled in sample_rows(predictor, dataset.pixels, rows, description, samples, change):
        collector.add(sampled)
    seen = collector.observations(dataset.truths(rows), dataset.parts[rows])
    return replace(seen, unknown=dataset.unknown[rows])


def with_fewer_samples(
    predictor: Predictor, dataset: Dataset, rows: Rows, counts: Sequence[int] = SAMPLE_COUNTS
) -> dict[int, Observations]:
    """The observations for each T, from one pass: a smaller T takes the first draws."""
    full = predictor.bundle.manifest.samples
    collectors = {n: Collector(predictor.task) for n in (*counts, full) if n <= full}
    for sampled in sample_rows(predictor, dataset.pixels, rows, "Varying T"):
        for count, collector in collectors.items():
            collector.add(sampled, count)
    labels = dataset.truths(rows)
    return {
        n: collector.observations(labels, dataset.parts[rows])
        for n, collector in collectors.items()
    }
