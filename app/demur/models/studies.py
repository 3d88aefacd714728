"""One answer for the several images of a patient or a part.

Draw t has the same weights for every image. So the images' draws are joined one by one into draws
of the study, which the task and the policy then take like those of an image.
"""

from collections.abc import Collection, Iterator

import numpy as np

from demur.core.arrays import Floats
from demur.core.assessment import HEATMAP, StudyImage
from demur.core.errors import OptionError
from demur.core.policy import StudyRule
from demur.models.predictor import Inputs, Predictor
from demur.tasks import AnyAssessment
from demur.tasks.task import Sampled, Task, summarise

# What belongs to the study's answer as a whole, and so is not repeated for each image.
OF_THE_WHOLE = {"id", "task", "model", "samples", "referral", "draws", "prediction_set"}


class Study:
    """Joins the draws of images as they come, so that memory does not grow with their number."""

    def __init__(self, task: Task, rule: StudyRule) -> None:
        self._task, self._rule = task, rule
        self._images = 0
        self._draws: Floats | None = None
        self._plain: Floats | None = None
        self._unfamiliarity: list[Floats] = []

    def add(self, step: Sampled) -> None:
        """The step must have kept all its draws."""
        self._images += len(step.draws)
        self._draws = self._join(self._draws, step.draws)
        if step.plain is not None:
            self._plain = self._join(self._plain, step.plain)
        if step.unfamiliarity is not None:
            self._unfamiliarity.append(step.unfamiliarity)

    def _join(self, so_far: Floats | None, more: Floats) -> Floats:
        draws = more if so_far is None else np.concatenate([so_far, more])
        if self._rule.combine == "mean":
            return np.asarray(draws.sum(axis=0, keepdims=True))
        return self._task.most_suspect(draws, self._rule.normal)[None]

    def sampled(self) -> Sampled:
        """Return a step of one row. A study is as unfamiliar as its strangest image."""
        assert self._draws is not None
        share = 1 / self._images if self._rule.combine == "mean" else 1
        draws = share * self._draws
        unfamiliarity = None
        if self._unfamiliarity:
            unfamiliarity = np.concatenate(self._unfamiliarity).max(keepdims=True)
        plain = None if self._plain is None else share * self._plain
        counts = np.array([draws.shape[1]])
        return Sampled(summarise(self._task, draws), counts, draws, unfamiliarity, plain)


def check_takes_studies(predictor: Predictor) -> None:
    predictor.input.check_kind(has_scores=False)
    if not predictor.task.combinations:
        raise OptionError(
            f"A {predictor.task.name} model answers each image by itself, and takes no study.",
            code="wrong_task",
        )


def usual_rule(predictor: Predictor) -> StudyRule:
    """How a study is joined for its reviewer, under a policy that was made for single images."""
    if predictor.bundle.manifest.normal:
        return StudyRule(combine="any", normal=predictor.classes[0])
    return StudyRule(combine=predictor.task.combinations[0])


def assess_study(
    predictor: Predictor,
    inputs: Inputs,
    policy: str | None,
    samples: int | None,
    include: Collection[str],
    part: str = "",
) -> Iterator[AnyAssessment | None]:
    """Yield the one reply. Before it, yield None wherever other work may have a turn."""
    check_takes_studies(predictor)
    rule = predictor.bundle.policy(policy)[1].study or usual_rule(predictor)
    study, images = Study(predictor.task, rule), []
    of_each = set(include) - {"draws"}
    for reply in predictor.assess_with_pauses(inputs, policy, samples, of_each, part, study.add):
        if reply is None:
            yield None
        else:
            images.append(StudyImage(**reply.model_dump(mode="json", exclude=OF_THE_WHOLE)))
    of_whole = set(include) - {HEATMAP}
    (whole,) = predictor.reply_to(study.sampled(), policy, samples, of_whole, part, is_study=True)
    yield whole.model_copy(update={"images": tuple(images)})
