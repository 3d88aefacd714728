"""The way of an image: its input, draws, the task's summary, the policy's decision, the reply."""

import math
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import cast

import numpy as np

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import EXAMPLES, FAMILIARITY
from demur.core.arrays import Floats
from demur.core.assessment import (
    HEATMAP,
    ModelIdentity,
    Novelty,
    Referral,
    finite_or_none,
    held_back,
)
from demur.core.decision import ACCEPTED, EXPLANATIONS, Decision, Looks, decide
from demur.core.errors import OptionError
from demur.core.policy import Policy, ScoreName, uncalibrated
from demur.core.settings import Settings
from demur.core.tags import GivenTags, read_part
from demur.images import ImageInput, ImageLimits, placement_of
from demur.models.cascade import SecondModel
from demur.runtime.draws.source import Batch, DrawSource
from demur.runtime.familiarity import Examples, Familiarity
from demur.runtime.heatmaps import find_heatmap
from demur.runtime.inputs import InputArray, input_of
from demur.runtime.session import OutOfMemoryError
from demur.tasks import AnyAssessment
from demur.tasks.task import Sampled
from demur.tasks.totals import TotalsOfClasses

# The most numbers that are drawn at once. With many classes or draws, it makes the steps smaller.
STEP_VALUES = 2**20
UNCOVERED = "No threshold is certified for images with these tags, so a person should look."

# One array with a row for each image, or an array each, since images may differ in size.
Inputs = InputArray | Sequence[InputArray]


def _novelty(policy: Policy, unfamiliarity: Floats | None, row: int) -> Novelty | None:
    if policy.unfamiliar_above is None or unfamiliarity is None:
        return None
    return Novelty(value=finite_or_none(unfamiliarity[row]), threshold=policy.unfamiliar_above)


class Predictor:
    """A loaded bundle; `open_predictor` makes one. Safe to call from several threads."""

    def __init__(self, bundle: Bundle, settings: Settings, source: DrawSource) -> None:
        self.bundle, self.settings, self.source = bundle, settings, source
        self.name, self.classes = bundle.name, bundle.manifest.classes
        self.task = bundle.task
        self.input = input_of(bundle)
        has_check = FAMILIARITY in bundle.manifest.files
        self.familiarity = bundle.parse(FAMILIARITY, Familiarity.from_bytes) if has_check else None
        has_examples = EXAMPLES in bundle.manifest.files
        self.examples = bundle.parse(EXAMPLES, Examples.from_bytes) if has_examples else None
        self._second = SecondModel(bundle) if bundle.manifest.cascade else None
        self.limits = ImageLimits.from_settings(settings)

    @property
    def has_draws(self) -> bool:
        """False for a model that gives one answer an image."""
        return self.bundle.manifest.samples > 1

    @property
    def scores(self) -> tuple[ScoreName, ...]:
        """The scores that exist for this model. The others are NaN, and null in a reply."""
        scores = self.task.scores
        return tuple(name for name in scores if self.has_draws or not scores[name].needs_draws)

    def predict(
        self,
        image: ImageInput,
        *,
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
        include: Collection[str] = (),
        tags: GivenTags = None,
    ) -> AnyAssessment:
        """Assess a path, a file's bytes, a Pillow image or an (H, W) or (H, W, C) array."""
        self.check_options(policy, samples, include)
        inputs = [self.read(image, include)]
        return self.assess(inputs, policy, samples, include_draws, include=include, tags=tags)[0]

    def read(self, image: ImageInput, include: Collection[str] = ()) -> InputArray:
        read = self.input.read(image, self.limits)
        self.input.check_size(read, include, self.limits)
        return read

    def check_options(
        self, policy: str | None, samples: int | None, include: Collection[str] = ()
    ) -> None:
        self.bundle.policy(policy)
        self.task.check_extras(include)
        self.input.check_extras(include)
        most = min(self.settings.max_samples, self.source.count or self.settings.max_samples)
        least = self.input.least_samples if self.has_draws else 1
        if samples is not None and not least <= samples <= most:
            allowed = f"from {least} to {most:,}" if least < most else f"{most} for this model"
            raise OptionError(
                f"samples must be {allowed}, not {samples}.", code="samples_out_of_range"
            )

    def assess(
        self,
        inputs: Inputs,
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
        *,
        include: Collection[str] = (),
        tags: GivenTags = None,
    ) -> list[AnyAssessment]:
        """One reply for each image, with the task's extras that `include` names.

        Images with tags that the policy does not cover are held, since only a service's guard can
        earn them a threshold.
        """
        include = {*include, "draws"} if include_draws else include
        self.check_options(policy, samples, include)
        part, (_, rule) = read_part(tags), self.bundle.policy(policy)
        replies = filter(None, self.assess_with_pauses(inputs, policy, samples, include, part))
        if rule.covers(part) or not rule.certified:
            return list(replies)
        return [
            reply.model_copy(update={"referral": held_back(reply.referral, UNCOVERED)})
            for reply in replies
        ]

    def assess_with_pauses(
        self,
        inputs: Inputs,
        policy: str | None,
        samples: int | None,
        include: Collection[str],
        part: str = "",
        collect: Callable[[Sampled], None] | None = None,
    ) -> Iterator[AnyAssessment | None]:
        """Yield the replies, and None between the runs of one image, where others may have a turn.

        The options must have passed `check_options`. The caller must hold back the replies of a
        part that the policy does not cover. `collect` is given each step, with all its draws.
        """
        images = iter(inputs)
        for reply in self._replies(inputs, policy, samples, include, part, collect):
            if reply is not None and HEATMAP in include and reply.heatmap is None:
                heatmap = yield from find_heatmap(self.source, self.task, next(images), reply)
                yield reply.model_copy(update={"heatmap": heatmap})
            else:
                yield reply

    def _replies(
        self,
        inputs: Inputs,
        policy: str | None,
        samples: int | None,
        include: Collection[str],
        part: str,
        collect: Callable[[Sampled], None] | None,
    ) -> Iterator[AnyAssessment | None]:
        may_stop = samples in (None, self.bundle.manifest.samples) and not collect
        stopped_by = self.bundle.policy(policy)[1].for_part(part) if may_stop else None
        keep_draws, placements = "draws" in include or bool(collect), map(placement_of, inputs)
        for step in self._steps(inputs, samples, stopped_by, keep_draws, False, include):
            if step is not None:
                placed = replace(step, placements=list(islice(placements, len(step.counts))))
                yield from self.reply_to(placed, policy, samples, include, part)
                if not collect:
                    continue
                collect(step)
            yield None

    def reply_to(
        self,
        step: Sampled,
        policy: str | None,
        samples: int | None,
        include: Collection[str],
        part: str,
        *,
        is_study: bool = False,
    ) -> Iterator[AnyAssessment]:
        """Decide on each row of the step, and yield its reply."""
        name, stored = self.bundle.policy(policy)
        is_other_unit = stored.rule != "none" and is_study != (stored.study is not None)
        rule = uncalibrated(stored.score) if is_other_unit else stored.for_part(part)
        as_fitted = samples in (None, self.bundle.manifest.samples)
        calibrated = as_fitted and rule.rule != "none"
        decision = decide(
            rule, Looks.final(step.summary, rule.score), step.unfamiliarity, self.task
        )
        if is_other_unit:
            decision.reasons["other_unit"] = decision.reasons.pop("uncertified")
        decided = replace(step, summary=replace(step.summary, predicted=decision.predicted))
        for row, count in enumerate(step.counts.tolist()):
            yield self.task.reply(
                decided,
                row,
                rule if as_fitted else None,
                include,
                id=uuid.uuid4().hex,
                model=ModelIdentity(name=self.name, version=self.bundle.version),
                samples=count,
                novelty=_novelty(rule, step.unfamiliarity, row),
                referral=self._referral(name, rule, decision, row, calibrated),
            )

    def step_size(self, samples: int) -> int:
        """How many images to draw for at once."""
        by_memory = STEP_VALUES // (samples * math.prod(self.task.draw_shape))
        return self.input.batch_size(max(1, min(self.source.batch_size, by_memory)))

    def sample(
        self,
        inputs: Inputs,
        samples: int | None = None,
        policy: Policy | None = None,
        keep_draws: bool = False,
        with_plain: bool = False,
        include: Collection[str] = (),
    ) -> Iterator[Sampled]:
        """Draw for a few images at a time, in order. Given a policy, stop as early as it allows."""
        return filter(None, self._steps(inputs, samples, policy, keep_draws, with_plain, include))

    def _steps(
        self,
        inputs: Inputs,
        samples: int | None,
        policy: Policy | None,
        keep_draws: bool,
        with_plain: bool,
        include: Collection[str],
    ) -> Iterator[Sampled | None]:
        samples = samples or self.bundle.manifest.samples
        keeps = bool(self.task.draw_shape)
        keep_draws, with_plain = keep_draws and keeps, with_plain and keeps

        def fold(given: Inputs, shown: InputArray) -> Sampled:
            batch = self.source.begin(shown)
            if self._second is None:
                return self._fold(batch, shown, samples, policy, keep_draws, with_plain)
            first = self._fold(batch, shown, samples, self._second.gate(samples), True, with_plain)
            return self._second.follow(first, batch, given)

        form, start = self.bundle.manifest.image_input, 0
        while start < len(inputs):
            some = inputs[start : start + self.step_size(samples)]
            try:
                yield from self.task.sample(some, form, partial(fold, some), include)
            except OutOfMemoryError:
                if self.source.take_less():
                    continue
                raise
            start += len(some)

    def _fold(
        self,
        batch: Batch,
        inputs: InputArray,
        samples: int,
        policy: Policy | None,
        keep_draws: bool,
        with_plain: bool,
    ) -> Sampled:
        task = self.task
        unfamiliarity = self.familiarity.unfamiliarity(batch.features) if self.familiarity else None
        stopping = policy.stopping if policy else None
        stops = stopping.after if stopping else ()
        kept = samples if keep_draws else max(stops, default=0)
        draws = np.full((len(inputs), kept, *task.draw_shape), np.nan)
        totals, undecided = task.totals(len(inputs)), np.arange(len(inputs))
        chunk_size = max(1, STEP_VALUES // task.draw_size(inputs.shape))
        edges = sorted({*range(0, samples, chunk_size), *stops, samples})
        if batch.sums and not kept:
            edges = []
            for images, sums in batch.sums(samples):
                cast(TotalsOfClasses, totals).merge(images, sums)
        for start, stop in pairwise(edges):
            chunk = task.to_draws(batch.draw(undecided, start, stop))
            totals.add(undecided, chunk)
            if stop <= kept:
                draws[undecided, start:stop] = chunk
            if policy and stopping and stop in stops:
                look = task.early_look(stopping, policy.score, totals.summary(), draws[:, :stop])
                referred = decide(policy, look, unfamiliarity, self.task).referred
                undecided = undecided[referred[undecided]]
                if len(undecided) == 0:
                    break
        plain = task.to_draws(batch.plain()) if with_plain else None
        outputs = batch.trunk_outputs
        further = {name: outputs[name]() for name in task.further_outputs if name in outputs}
        summary = totals.summary()
        return Sampled(summary, totals.counts, draws, unfamiliarity, plain, further=further)

    def _referral(
        self, name: str, policy: Policy, decision: Decision, row: int, calibrated: bool
    ) -> Referral:
        reasons = tuple(reason for reason, flags in decision.reasons.items() if flags[row])
        return Referral(
            refer=bool(decision.referred[row]),
            reasons=reasons,
            explanation=EXPLANATIONS[reasons[0]] if reasons else ACCEPTED,
            policy=name,
            policy_version=self.bundle.policy_versions[name],
            score=policy.score,
            value=finite_or_none(decision.values[row]),
            threshold=policy.threshold,
            thresholds={score: policy.thresholds.get(score) for score in self.task.shown_scores},
            calibrated=calibrated,
            guarantee=policy.guarantee if calibrated and policy.certified else None,
            screening=policy.screening,
        )
