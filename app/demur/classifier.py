"""The one path from an image to an assessment, for the API, the command line and calibration."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.bundle import Bundle
from demur.engine import Device, Engine
from demur.engine.runtime import CPU, OutOfMemoryError
from demur.engine.sampler import Tuning
from demur.errors import BundleError, DemurError, DeviceError, OptionError
from demur.images import ImageInput, ImageLimits, Pixels, read_pixels
from demur.manifest import MANIFEST
from demur.policy import ACCEPTED, EXPLANATIONS, Policy, any_reason
from demur.reference import check_reference, probe
from demur.results import (
    Assessment,
    ClassProbability,
    Draws,
    ModelIdentity,
    Referral,
    Uncertainty,
)
from demur.scores import SIX_SCORES, Floats, Summary, softmax, summarise

# With many classes or draws, a step takes fewer images than the engine could.
STEP_PROBABILITIES = 2**20


@dataclass(frozen=True)
class Sampled:
    """(N, T, K) probabilities, of which each image has its first `used` and then NaN."""

    draws: Floats
    used: NDArray[np.int64]
    unfamiliarity: Floats | None


class Classifier:
    """A loaded bundle. Safe to call from several threads."""

    def __init__(
        self,
        bundle: Bundle,
        device: Device = "auto",
        *,
        threads: int | None = None,
        limits: ImageLimits | None = None,
        max_samples: int = 1_000,
        rate: float | None = None,
        gpu: int = 0,
        tuning: Tuning | None = None,
    ) -> None:
        self.bundle = bundle
        self.engine = Engine(bundle, device, threads, rate, gpu, tuning)
        self.familiarity = bundle.read_familiarity()
        self.limits = limits or ImageLimits()
        self._max_samples = max_samples

    @property
    def name(self) -> str:
        return self.bundle.name

    @property
    def classes(self) -> tuple[str, ...]:
        return self.bundle.manifest.classes

    def predict(
        self,
        image: ImageInput,
        *,
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
    ) -> Assessment:
        """Assess a path, a file's bytes, a Pillow image or an (H, W) or (H, W, C) array."""
        self.check_options(policy, samples)
        return self.assess(self.read(image)[None], policy, samples, include_draws)[0]

    def read(self, image: ImageInput) -> Pixels:
        return read_pixels(image, self.bundle.manifest.preprocessing, self.limits)

    def try_read(self, image: ImageInput) -> Pixels | DemurError:
        try:
            return self.read(image)
        except DemurError as error:
            return error.detached()

    def assess_readings(
        self,
        readings: Sequence[Pixels | DemurError],
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
    ) -> list[Assessment | DemurError]:
        """Assess what was read as one batch, and leave each failure in its place."""
        good = np.array([pixels for pixels in readings if not isinstance(pixels, DemurError)])
        assessed = iter(self.assess(good, policy, samples, include_draws))
        return [read if isinstance(read, DemurError) else next(assessed) for read in readings]

    def check_options(self, policy: str | None, samples: int | None) -> None:
        self.bundle.policy(policy)
        if samples is not None and not 2 <= samples <= self._max_samples:
            raise OptionError(
                f"samples must be from 2 to {self._max_samples:,}, not {samples}.",
                code="samples_out_of_range",
            )

    def warm_up(self, *, require_noise: bool = True) -> None:
        """Run the whole path, and refuse draws that are all equal or differ from the bundle's."""
        samples = self.bundle.manifest.samples
        try:
            for size in self.engine.warmed_sizes:
                list(self.sample(probe(self.bundle, size)))
            logits = self.engine.run_head(self.engine.run_trunk(probe(self.bundle)), samples)[0]
        except DemurError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if self.engine.provider != CPU:
                raise DeviceError(f"CUDA cannot run model '{self.name}': {error}") from error
            raise self.bundle.damaged(MANIFEST, f"it does not fit the graphs ({error})") from error
        check_reference(self.bundle, self.engine, logits)
        if require_noise and (logits == logits[0]).all():
            raise BundleError(
                f"Every draw of model '{self.name}' is the same, so it cannot tell how unsure it "
                "is. Only a model with noise can be served.",
                code="draws_do_not_vary",
            )

    def step_size(self, samples: int) -> int:
        by_draws = STEP_PROBABILITIES // (samples * len(self.classes))
        return max(1, min(self.engine.batch_size, by_draws))

    def sample(
        self, pixels: Pixels, samples: int | None = None, stop_by: Policy | None = None
    ) -> Iterator[Sampled]:
        """Draw for (N, H, W, C) pixels, yielding a few images at a time, in order."""
        samples = samples or self.bundle.manifest.samples
        start = 0
        while start < len(pixels):
            try:
                step = self._step(pixels[start : start + self.step_size(samples)], samples, stop_by)
            except OutOfMemoryError:
                if self.engine.take_less():
                    continue
                raise
            start += len(step.draws)
            yield step

    def _step(self, pixels: Pixels, samples: int, stop_by: Policy | None) -> Sampled:
        activations = self.engine.run_trunk(pixels)
        check = self.familiarity
        unfamiliarity = check.unfamiliarity(activations.features) if check else None
        draws = np.full((len(pixels), samples, len(self.classes)), np.nan)
        used = np.zeros(len(pixels), dtype=np.int64)
        going, start = np.arange(len(pixels)), 0
        stopping = stop_by.stopping if stop_by else None
        for stop in (*(stopping.after if stopping else ()), samples):
            draws[going, start:stop] = softmax(
                self.engine.run_head(activations, stop, start, going)
            )
            used[going] = start = stop
            if stop_by and stopping and stop < samples:
                so_far = draws[going, :stop]
                reasons = stop_by.reasons_from(
                    stopping.look(so_far, stop_by.score)[1],
                    so_far.mean(axis=1).argmax(axis=1),
                    None if unfamiliarity is None else unfamiliarity[going],
                    self.classes,
                )
                if not len(going := going[any_reason(reasons)]):
                    break
        return Sampled(draws, used, unfamiliarity)

    def assess(
        self,
        pixels: Pixels,
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
    ) -> list[Assessment]:
        self.check_options(policy, samples)
        name, rule = self.bundle.policy(policy)
        as_fitted = samples in (None, self.bundle.manifest.samples)
        calibrated = as_fitted and rule.rule != "none"
        assessments = []
        for step in self.sample(pixels, samples, rule if as_fitted else None):
            by_row = {}
            for count in set(step.used.tolist()):
                rows = np.flatnonzero(step.used == count)
                draws = step.draws[rows, :count]
                summary = summarise(draws)
                unfamiliarity = None if step.unfamiliarity is None else step.unfamiliarity[rows]
                reasons = rule.reasons(summary, unfamiliarity, self.classes)
                for index, row in enumerate(rows.tolist()):
                    held = tuple(reason for reason, flags in reasons.items() if flags[index])
                    value = summary.scores[rule.score][index]
                    referral = self._referral(name, held, value, calibrated)
                    by_row[row] = self._assessment(
                        summary, index, draws[index], referral, include_draws
                    )
            assessments += [by_row[row] for row in range(len(by_row))]
        return assessments

    def _referral(
        self, name: str, reasons: tuple[str, ...], value: float, calibrated: bool
    ) -> Referral:
        policy = self.bundle.policies[name]
        return Referral(
            refer=bool(reasons),
            reasons=reasons,
            explanation=EXPLANATIONS[reasons[0]] if reasons else ACCEPTED,
            policy=name,
            policy_version=self.bundle.policy_versions[name],
            score=policy.score,
            value=_finite(value),
            threshold=policy.threshold,
            thresholds={score: policy.thresholds.get(score) for score in SIX_SCORES},
            calibrated=calibrated,
            guarantee=policy.guarantee if calibrated and policy.certified else None,
        )

    def _assessment(
        self, summary: Summary, row: int, draws: Floats, referral: Referral, include_draws: bool
    ) -> Assessment:
        mean = [_finite(value) for value in summary.mean[row].tolist()]
        first, second = (
            ClassProbability(label=self.classes[index], probability=mean[index])
            for index in np.argsort(-summary.mean[row], kind="stable")[:2]
        )
        values = [[_finite(p) for p in draw] for draw in draws.tolist()] if include_draws else None
        return Assessment(
            id=uuid.uuid4().hex,
            model=ModelIdentity(name=self.name, version=self.bundle.version),
            samples=len(draws),
            prediction=first,
            runner_up=second,
            probabilities=dict(zip(self.classes, mean, strict=True)),
            uncertainty=Uncertainty(
                **{name: _finite(summary.scores[name][row]) for name in SIX_SCORES}
            ),
            referral=referral,
            draws=Draws(classes=self.classes, values=values) if values else None,
        )


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
