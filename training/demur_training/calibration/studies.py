"""Letting calibration and reports take each study as they would one image."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from demur.core.policy import UNCALIBRATED_NAME, Policy, StudyRule, uncalibrated
from demur.models.predictor import Inputs, Predictor
from demur.models.studies import Study
from demur.tasks.task import Sampled
from demur_training.data import Dataset
from demur_training.data.studies import by_study


class StudyPredictor(Predictor):
    """Each of its inputs is all the images of a study."""

    def __init__(self, images: Predictor, rule: StudyRule) -> None:
        super().__init__(images.bundle, images.settings, images.source)
        self._rule = rule

    def sample(
        self,
        inputs: Inputs,
        samples: int | None = None,
        policy: Policy | None = None,
        keep_draws: bool = False,
        with_plain: bool = False,
        include: Collection[str] = (),
    ) -> Iterator[Sampled]:
        for images in inputs:
            study = Study(self.task, self._rule)
            for step in super().sample(images, samples, keep_draws=True, with_plain=with_plain):
                study.add(step)
            yield study.sampled()


def in_units(predictor: Predictor, dataset: Dataset) -> tuple[Predictor, Dataset, StudyRule | None]:
    """Both by study, with the rule that joins one, if the data has studies.

    The predictor's bundle then has only the policies that were made for that unit.
    """
    if not dataset.source.studies:
        return _with_policies_for(predictor, None), dataset, None
    studies = by_study(dataset)
    joining = StudyPredictor(_with_policies_for(predictor, studies.rule), studies.rule)
    return joining, studies, studies.rule


def _with_policies_for(predictor: Predictor, rule: StudyRule | None) -> Predictor:
    bundle = predictor.bundle
    policies = {name: each for name, each in bundle.policies.items() if each.study == rule}
    if policies == bundle.policies:
        return predictor
    if not policies:
        unit = "studies that are joined in this way" if rule else "single images"
        lacking = uncalibrated(bundle.task.usual_score, f"The model has no policy for {unit}.")
        policies = {UNCALIBRATED_NAME: lacking}
    default = bundle.default_policy if bundle.default_policy in policies else next(iter(policies))
    narrowed = replace(bundle, policies=policies, default_policy=default)
    return Predictor(narrowed, predictor.settings, predictor.source)


def for_another_unit(policy: Policy) -> Policy:
    """What a new version keeps of a policy whose unit its data lacks. It refers everything."""
    return Policy(
        rule=policy.rule,
        score=policy.score,
        thresholds={policy.score: None},
        always_refer=policy.always_refer,
        study=policy.study,
        guarantee=policy.guarantee,
        budget=policy.budget,
        prices=policy.prices,
        shortfall="Retraining certifies only the default policy's unit; calibrate this one again.",
    )
