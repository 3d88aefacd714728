"""The one path from an image to an assessment, for the API, the command line and calibration."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from demur.bundle import Bundle
from demur.engine import Device, Engine
from demur.errors import BundleError, OptionError
from demur.images import ImageInput, ImageLimits, Pixels, read_pixels
from demur.manifest import MANIFEST
from demur.policy import ACCEPTED, EXPLANATIONS
from demur.results import (
    Assessment,
    ClassProbability,
    Draws,
    ModelIdentity,
    Referral,
    Uncertainty,
)
from demur.scores import SIX_SCORES, Floats, Summary, softmax, summarise

# Bounds on one step, so that memory does not grow with the number of images.
STEP_IMAGES = 64
STEP_PIXELS = 2**17
STEP_PROBABILITIES = 2**20


@dataclass(frozen=True)
class Sampled:
    """(N, T, K) probabilities, and N distances if the bundle checks for unfamiliar images."""

    draws: Floats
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
    ) -> None:
        self.bundle = bundle
        self.engine = Engine(bundle, device, threads, rate)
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

    def check_options(self, policy: str | None, samples: int | None) -> None:
        self.bundle.policy(policy)
        if samples is not None and not 2 <= samples <= self._max_samples:
            raise OptionError(
                f"samples must be from 2 to {self._max_samples:,}, not {samples}.",
                code="samples_out_of_range",
            )

    def warm_up(self, *, require_noise: bool = True) -> None:
        """Run the whole path once, and refuse a model whose draws are all equal."""
        shape = self.bundle.manifest.preprocessing.shape
        pattern = (np.arange(math.prod(shape)) * 37 % 251).astype(np.uint8).reshape(1, *shape)
        try:
            activations, features = self.engine.run_trunk(pattern)
            logits = self.engine.run_head(activations, self.bundle.manifest.samples)[0]
            if self.familiarity:
                self.familiarity.unfamiliarity(features)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise self.bundle.damaged(MANIFEST, f"it does not fit the graphs ({error})") from error
        if require_noise and (logits == logits[0]).all():
            raise BundleError(
                f"Every draw of model '{self.name}' is the same, so it cannot tell how unsure it "
                "is. Only a model with noise can be served.",
                code="draws_do_not_vary",
            )

    def step_size(self, samples: int) -> int:
        height, width, _ = self.bundle.manifest.preprocessing.shape
        by_draws = STEP_PROBABILITIES // (samples * len(self.classes))
        return max(1, min(STEP_IMAGES, STEP_PIXELS // (height * width), by_draws))

    def sample(self, pixels: Pixels, samples: int | None = None) -> Iterator[Sampled]:
        """Draw for (N, H, W, C) pixels, yielding a few images at a time, in order."""
        samples = samples or self.bundle.manifest.samples
        step = self.step_size(samples)
        for start in range(0, len(pixels), step):
            activations, features = self.engine.run_trunk(pixels[start : start + step])
            yield Sampled(
                softmax(self.engine.run_head(activations, samples)),
                self.familiarity.unfamiliarity(features) if self.familiarity else None,
            )

    def assess(
        self,
        pixels: Pixels,
        policy: str | None = None,
        samples: int | None = None,
        include_draws: bool = False,
    ) -> list[Assessment]:
        self.check_options(policy, samples)
        policy_name, rule = self.bundle.policy(policy)
        assessments = []
        for sampled in self.sample(pixels, samples):
            summary = summarise(sampled.draws)
            reasons = rule.reasons(summary, sampled.unfamiliarity, self.classes)
            for row, draws in enumerate(sampled.draws):
                held = tuple(reason for reason, flags in reasons.items() if flags[row])
                referral = self._referral(policy_name, held, summary, row, len(draws))
                assessments.append(self._assessment(summary, row, draws, referral, include_draws))
        return assessments

    def _referral(
        self, name: str, reasons: tuple[str, ...], summary: Summary, row: int, samples: int
    ) -> Referral:
        policy = self.bundle.policies[name]
        calibrated = samples == self.bundle.manifest.samples and policy.rule != "none"
        return Referral(
            refer=bool(reasons),
            reasons=reasons,
            explanation=EXPLANATIONS[reasons[0]] if reasons else ACCEPTED,
            policy=name,
            policy_version=self.bundle.policy_versions[name],
            score=policy.score,
            value=_finite(summary.scores[policy.score][row]),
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
