"""The decision to refer, and where it fails a target. Serving and calibration both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from demur.core.arrays import Answers, Flags, Floats, Indices
from demur.core.assessment import Screening, Target
from demur.core.policy import Policy, ScoreName, Stopping

# In order of precedence: the first reason that holds explains the referral.
EXPLANATIONS = {
    "non_finite": "The model gave no usable numbers for this image, so a person should look.",
    "uncertified": "This policy has no certified threshold, so every image goes to a person.",
    "other_unit": "This is a study and the policy is for single images, or the other way round.",
    "unfamiliar": "This image is unlike those the model learned from, so a person should look.",
    "class_always_referred": "Images that look like this class always go to a person.",
    "inconclusive": "The class screened for is neither ruled in nor out, so a person should look.",
    "uncertain": "The model is too unsure of this image to decide alone.",
}
ACCEPTED = "The model is sure enough of this image to decide alone."


class Labelling(Protocol):
    """What rules by class ask of a task, which explains these."""

    classes: tuple[str, ...]

    def has_label(self, truths: Answers, label: str) -> Flags: ...

    def lacks_label(self, truths: Answers, label: str) -> Flags: ...


@dataclass(frozen=True)
class Summary:
    """For each of N images: the model's answer, the mean of its draws, and every score."""

    predicted: Answers
    mean: Floats
    scores: dict[ScoreName, Floats]


@dataclass(frozen=True)
class Looks:
    """What N images showed each of the S times that their draws were looked at, as (N, S) arrays.

    A policy looks once, after all T draws, unless it may stop early.
    """

    values: Floats
    # What is compared with the threshold: the score, plus a margin while draws are still to come.
    bounds: Floats
    predicted: Answers
    # (N, K): the mean of the draws, which screening needs. Joined looks have none.
    mean: Floats | None = None

    @classmethod
    def final(cls, summary: Summary, score: ScoreName) -> "Looks":
        values = summary.scores[score][:, None]
        return cls(values, values, summary.predicted[:, None], summary.mean)

    @classmethod
    def early(
        cls, summary: Summary, score: ScoreName, stopping: Stopping, influence: Floats
    ) -> "Looks":
        """A look at the first t draws. `influence` is how far each pulls the score, as (N, t).

        Its bound lies some standard errors (by the delta method) above the score so far. Where
        further passes are to come, that score is first scaled up by the policy's headroom.
        """
        standard_error = influence.std(axis=1, ddof=1) / np.sqrt(influence.shape[1])
        look = cls.final(summary, score)
        margin = stopping.standard_errors * standard_error[:, None]
        return cls(look.values, stopping.headroom * look.values + margin, look.predicted)

    @classmethod
    def join(cls, parts: Sequence["Looks"], axis: int) -> "Looks":
        return cls(
            np.concatenate([part.values for part in parts], axis),
            np.concatenate([part.bounds for part in parts], axis),
            np.concatenate([part.predicted for part in parts], axis),
        )

    def take(self, images: Indices | Flags) -> "Looks":
        mean = None if self.mean is None else self.mean[images]
        return Looks(self.values[images], self.bounds[images], self.predicted[images], mean)


@dataclass(frozen=True)
class Decision:
    """One entry an image, from the look that decided: the first to accept, or else the last."""

    referred: Flags
    reasons: dict[str, Flags]
    look: Indices
    values: Floats
    # The answer to give. Under a screening policy it need not be the likeliest class.
    predicted: Answers
    # (N, S): whether each look would accept.
    accepting: Flags


def decide(policy: Policy, looks: Looks, unfamiliarity: Floats | None, task: Labelling) -> Decision:
    reasons = {"non_finite": ~np.isfinite(looks.bounds)}
    predicted, inconclusive = looks.predicted, None
    if policy.screening:
        predicted, inconclusive = _screen(policy.screening, looks, task.classes)
    if policy.threshold is None:
        reasons["uncertified"] = np.ones(looks.bounds.shape, dtype=bool)
    if policy.unfamiliar_above is not None:
        if unfamiliarity is None:
            raise ValueError("This policy needs the bundle's check for unfamiliar images.")
        at_each_look = np.broadcast_to(unfamiliarity[:, None], looks.bounds.shape)
        reasons["non_finite"] |= ~np.isfinite(at_each_look)
        reasons["unfamiliar"] = at_each_look > policy.unfamiliar_above
    if policy.always_refer:
        listed = [task.has_label(predicted, label) for label in policy.always_refer]
        reasons["class_always_referred"] = np.logical_or.reduce(listed)
    if inconclusive is not None:
        reasons["inconclusive"] = inconclusive
    if policy.threshold is not None:
        reasons["uncertain"] = looks.bounds > policy.threshold

    accepting = ~np.any(list(reasons.values()), axis=0)
    referred = ~accepting.any(axis=1)
    look = np.where(referred, accepting.shape[1] - 1, accepting.argmax(axis=1))
    deciding = np.arange(len(look)), look
    held = {reason: flags[deciding] for reason, flags in reasons.items()}
    return Decision(referred, held, look, looks.values[deciding], predicted[deciding], accepting)


def _screen(screening: Screening, looks: Looks, classes: Sequence[str]) -> tuple[Indices, Flags]:
    """The answers, and which images lie between the thresholds and so keep the model's own."""
    if looks.mean is None:
        raise ValueError("A screening policy needs the probabilities.")
    label = classes.index(screening.label)
    probability = looks.mean[:, [label]]
    ruled_in, ruled_out = probability > screening.rule_in, probability <= screening.rule_out
    others = np.delete(np.arange(len(classes)), label)
    likeliest_other = others[looks.mean[:, others].argmax(axis=1, keepdims=True)]
    answers = np.select([ruled_in, ruled_out], [label, likeliest_other], looks.predicted)
    return answers, ~(ruled_in | ruled_out)


def failures_and_trials(
    target: Target,
    task: Labelling,
    accepted: Flags,
    wrong: Flags,
    answers: Answers,
    truths: Answers,
) -> tuple[Flags, Flags]:
    """Mark the images that fail a target, and all those that its rate is a share of.

    The arrays have one shape. `answers` are those that the policy decided on. Only `missed` has
    referred images among its trials. A target with a label is about that label alone, whatever
    else is wrong. Where a truth leaves the label open, the image counts only if it could fail.
    """
    wrongly_accepted = accepted & wrong
    if target.label is None:
        return wrongly_accepted, accepted
    said = task.has_label(answers, target.label)
    present, absent = task.has_label(truths, target.label), task.lacks_label(truths, target.label)
    overlooked, imagined = wrongly_accepted & ~said & ~absent, wrongly_accepted & said & ~present
    match target.kind:
        case "error":
            return imagined, accepted & said
        case "missed":
            return overlooked, overlooked | present
        case "false_negative":
            return overlooked, overlooked | (accepted & present)
        case "false_positive":
            return imagined, imagined | (accepted & absent)
