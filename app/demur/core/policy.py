"""A stored rule that turns scores into a referral."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from demur.core.assessment import (
    Guarantee,
    Prevalence,
    Screening,
    Target,
    Unit,
    describe_population,
)
from demur.core.costs import Prices
from demur.core.tags import describe_part, narrowed

Rule = Literal["mean", "median", "budget", "risk", "cost", "none"]
Combination = Literal["any", "mean"]
ScoreName = Literal[
    "sigma_pred",
    "sigma_squared",
    "sigma_model",
    "variation_ratio",
    "predictive_entropy",
    "mutual_information",
    "least_confidence",
    "expected_loss",
    "epistemic",
    "aleatoric",
    "total",
]
ALL_SCORES: tuple[ScoreName, ...] = get_args(ScoreName)
SIX_SCORES = ALL_SCORES[:6]
# These depend only on the mean of the draws, so a few draws give their standard error.
STOPPABLE: tuple[ScoreName, ...] = ("predictive_entropy", "least_confidence")
PARTS_NAMED = 8
# The threshold of a policy that refers every image by choice.
BELOW_EVERY_SCORE = -1.0


class _Stored(BaseModel):
    # An unknown field may be part of a newer rule, and ignoring it could accept what it refers.
    model_config = ConfigDict(frozen=True, extra="forbid")


class Budget(_Stored):
    max_referred: float = Field(gt=0, lt=1)
    confidence: float = Field(gt=0, lt=1)
    prevalence: Prevalence = None

    @property
    def only_class(self) -> str | None:
        """The class that it is about, if it is about one alone."""
        return next((name for name, share in (self.prevalence or {}).items() if share == 1), None)

    @property
    def claim(self) -> str:
        images = f"'{self.only_class}' images" if self.only_class else "images"
        return f"at most {self.max_referred * 100:g}% of {images} are referred"

    def describe(self, unit: Unit) -> str:
        population = describe_population(None if self.only_class else self.prevalence, unit)
        return f"With {self.confidence * 100:g}% confidence, {self.claim}{population}."


class Stopping(_Stored):
    after: tuple[int, ...] = Field(description="The numbers of draws at which it may stop.")
    standard_errors: float = Field(ge=0, allow_inf_nan=False)
    headroom: FiniteFloat = Field(
        1,
        ge=1,
        description="The score so far counts this many times.",
        exclude_if=lambda factor: factor == 1,
    )

    @model_validator(mode="after")
    def _check_rising(self) -> Self:
        if not self.after or self.after[0] < 2 or list(self.after) != sorted(set(self.after)):
            raise ValueError("after must rise, from 2 or more")
        return self


class PredictionSets(_Stored):
    coverage: float = Field(gt=0, lt=1)
    floors: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(
        min_length=1,
        description="The probability that puts a class in the set: one for all, or one a class.",
    )

    @property
    def per_class(self) -> bool:
        return len(self.floors) > 1

    def describe(self, unit: Unit) -> str:
        images = "each class's images" if self.per_class else "all images"
        return (
            "On average, its prediction set holds the true class for at least "
            f"{self.coverage * 100:g}% of {images}{describe_population(None, unit)}."
        )


class Intervals(_Stored):
    coverage: float = Field(gt=0, lt=1)
    deviations: FiniteFloat = Field(
        ge=0, description="How far an interval reaches each way, in total standard deviations."
    )

    def describe(self, unit: Unit) -> str:
        return (
            "On average, its interval holds the true value for at least "
            f"{self.coverage * 100:g}% of all images{describe_population(None, unit)}."
        )


class StudyRule(_Stored):
    """How the images of a study are joined."""

    combine: Combination
    normal: str | None = Field(None, description="With `any`: the one class that is no defect.")

    def describe(self) -> str:
        if self.combine == "mean":
            return "A study's answer is the mean over its images."
        if self.normal is None:
            return "A study has a finding if any of its images has."
        return f"A study is '{self.normal}' only if all its images are."


class Evidence(_Stored):
    """What the policy did on the images that it was fitted on."""

    images: int = Field(ge=0)
    referred: int = Field(ge=0)
    wrongly_accepted: int = Field(ge=0)
    unit: Unit = Field(description="`group`: one image a group was counted.")
    score_edges: tuple[FiniteFloat, ...] = Field(description="Deciles of the deciding score.")
    score_counts: tuple[int, ...] = Field(
        description="Images up to and including each edge, past the one before; then the rest."
    )
    screening: dict[str, FiniteFloat] | None = Field(
        None,
        description="Sensitivity, specificity, PPV and NPV among accepted images, where defined.",
        exclude_if=lambda rates: rates is None,
    )
    missed: dict[str, FiniteFloat] | None = Field(
        None,
        description="For each class with such a limit, the share accepted without it.",
        exclude_if=lambda rates: rates is None,
    )
    sets: dict[str, FiniteFloat] | None = Field(
        None,
        description="The sets' mean `size`; and `referred_size` and `referred_coverage`, if any.",
        exclude_if=lambda figures: figures is None,
    )


class Alternative(_Stored):
    """The threshold for another error target, and what it did on the images of the evidence."""

    max_error: float = Field(gt=0, lt=1)
    threshold: FiniteFloat
    referred: int = Field(ge=0)
    wrongly_accepted: int = Field(ge=0)


class PartRule(_Stored):
    """What a policy has of its own for the images with certain tags."""

    thresholds: dict[ScoreName, FiniteFloat | None]
    screening: Screening | None = None
    evidence: Evidence | None = None


class Policy(_Stored):
    rule: Rule
    score: ScoreName
    thresholds: dict[ScoreName, FiniteFloat | None]
    unfamiliar_above: FiniteFloat | None = None
    max_unfamiliar: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The share of ordinary images that set the limit, if the owner chose one.",
        exclude_if=lambda share: share is None,
    )
    always_refer: tuple[str, ...] = ()
    stopping: Stopping | None = None
    # Set if it is for studies, and so refers a single image.
    study: StudyRule | None = Field(None, exclude_if=lambda study: study is None)
    screening: Screening | None = Field(None, exclude_if=lambda screening: screening is None)
    sets: PredictionSets | None = Field(None, exclude_if=lambda sets: sets is None)
    intervals: Intervals | None = Field(None, exclude_if=lambda intervals: intervals is None)
    # What was asked for. It is promised only if `certified`.
    guarantee: Guarantee | None = None
    budget: Budget | None = None
    prices: Prices | None = Field(None, exclude_if=lambda prices: prices is None)
    shortfall: str | None = Field(
        None, description="Why it has no threshold, or which parts have none."
    )
    evidence: Evidence | None = None
    # These hold all together with the guarantee's confidence, so any may be chosen after looking.
    alternatives: tuple[Alternative, ...] = Field((), exclude_if=lambda steps: not steps)
    # The names of the tags that it was calibrated by, and each part that was certified.
    tags: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    parts: dict[str, PartRule] = Field({}, exclude_if=lambda parts: not parts)

    @model_validator(mode="after")
    def _check_score(self) -> Self:
        if self.score not in self.thresholds:
            raise ValueError(f"there is no threshold for the deciding score {self.score}")
        if any(rule.thresholds.get(self.score) is None for rule in self.parts.values()):
            raise ValueError(f"a part has no threshold for the deciding score {self.score}")
        if self.parts and not self.certified:
            raise ValueError("a policy with parts needs a threshold of its own")
        if self.stopping and self.score not in STOPPABLE:
            raise ValueError(f"{self.score} cannot stop early")
        if self.stopping and self.screening:
            raise ValueError("a screening policy cannot stop early")
        if self.stopping and self.sets:
            raise ValueError("a policy with prediction sets cannot stop early")
        return self

    @property
    def threshold(self) -> float | None:
        return self.thresholds[self.score]

    @property
    def certified(self) -> bool:
        return self.threshold is not None

    @property
    def prevalence(self) -> dict[str, float] | None:
        promise = self.guarantee or self.budget or self.prices
        return promise.prevalence if promise else None

    @property
    def unit(self) -> Unit:
        return self.evidence.unit if self.evidence else "image"

    def stating_unit(self) -> Self:
        """The policy with a guarantee that names the unit of its evidence."""
        guarantee = self.guarantee and self.guarantee.model_copy(update={"unit": self.unit})
        return self.model_copy(update={"guarantee": guarantee})

    def covers(self, part: str) -> bool:
        """Whether calibration's certificate is about the images of that part of the traffic."""
        return not self.tags or narrowed(part, self.tags) in self.parts

    def for_part(self, part: str) -> Self:
        """For a part that it does not cover, its own threshold is the most that can be earned."""
        own = self.parts.get(narrowed(part, self.tags))
        return self if own is None else self.model_copy(update=dict(own))

    def without_tags(self) -> Self:
        return self.model_copy(update={"tags": (), "parts": {}})

    def moved_to(self, step: Alternative) -> Self:
        """The policy for the error target of one of its alternatives."""
        assert self.guarantee
        assert self.evidence
        # The other figures of the sets are about the referred images, which change.
        sets = self.evidence.sets and {"size": self.evidence.sets["size"]}
        counts = {"referred": step.referred, "wrongly_accepted": step.wrongly_accepted}
        targets = (Target(kind="error", max=step.max_error),)
        changes = {
            "thresholds": {self.score: step.threshold},
            "guarantee": self.guarantee.model_copy(update={"targets": targets}),
            "evidence": self.evidence.model_copy(update={**counts, "sets": sets}),
            "shortfall": None,
            # Their thresholds were certified for the old target.
            "parts": {},
        }
        return self.model_copy(update=changes)

    def describe(self) -> str:
        covering = self.sets or self.intervals
        sentences = [
            self._describe_choice(),
            self._describe_rule(),
            covering.describe(self.unit) if covering else "",
            self.study.describe() if self.study and self.certified else "",
        ]
        return " ".join(filter(None, sentences))

    def _describe_choice(self) -> str:
        if not (self.prices and self.certified):
            return ""
        if self.threshold == BELOW_EVERY_SCORE and not self.parts:
            return "Refers every image, since nothing else was shown to be cheaper."
        return f"The cheapest at its prices{' that keeps its limits' if self.guarantee else ''}."

    def _describe_rule(self) -> str:
        if not self.certified:
            return f"Refers every image. {self.shortfall or ''}".strip()
        early = " It stops drawing once acceptance is clear." if self.stopping else ""
        screening = f" {self.screening.describe()}" if self.screening else ""
        if self.guarantee:
            if self.tags:
                return f"{self.guarantee.describe()} {self._describe_parts()}{early}"
            return self.guarantee.describe() + screening + early
        if self.budget:
            return self.budget.describe(self.unit) + early
        if self.prices:
            return f"It promises nothing.{screening}{early}"
        return f"Refers above the {self.rule} score of misclassified images; promises nothing."

    def _describe_parts(self) -> str:
        names = " and ".join(self.tags)
        if not self.parts:
            return f"No {names} is certified, so each is held until verdicts earn it a threshold."
        certified = [describe_part(part) for part in self.parts]
        if len(certified) > PARTS_NAMED:
            certified[PARTS_NAMED:] = [f"and {len(certified) - PARTS_NAMED} more"]
        return (
            f"That is for each of these by itself: {'; '.join(certified)}. Any other {names} is "
            "held until verdicts earn it a threshold."
        )


UNCALIBRATED_NAME = "uncalibrated"


def uncalibrated(
    score: ScoreName,
    shortfall: str = "The model has no policy yet; add one with `demur calibrate`.",
) -> Policy:
    return Policy(rule="none", score=score, thresholds={score: None}, shortfall=shortfall)
