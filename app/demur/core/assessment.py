"""The parts that every task's reply has, the same in Python, over HTTP and on the command line."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

HEATMAP = "heatmap"


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity, so a reply holds null in their place."""
    return float(value) if math.isfinite(value) else None


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class StudyImage(Result):
    """One image of a study, with its task's fields for the answer and the scores."""

    model_config = ConfigDict(extra="allow")

    file: str | None = Field(None, examples=["left.dcm"])
    heatmap: str | None = Field(None, exclude_if=lambda heatmap: heatmap is None)


class BaseReply(Result):
    """What the reply of any task can include."""

    images: tuple[StudyImage, ...] | None = Field(
        None,
        description="For a study, in the order of its files. No promise is about any one of them.",
        exclude_if=lambda images: images is None,
    )

    heatmap: str | None = Field(
        None,
        description="On request: a base64 grey PNG of the upright upload's size. White is where "
        "to look.",
        exclude_if=lambda heatmap: heatmap is None,
    )

    def only(self, include: Collection[str]) -> Self:
        """Without the extras that are not named."""
        if self.images and HEATMAP not in include:
            images = tuple(image.model_copy(update={"heatmap": None}) for image in self.images)
            return self.model_copy(update={"images": images})
        if HEATMAP in include or self.heatmap is None:
            return self
        return self.model_copy(update={"heatmap": None})

    def with_file_names(self, names: Iterable[str | None]) -> Self:
        """Only a study's reply has any."""
        if not self.images:
            return self
        named = zip(self.images, names, strict=False)
        images = tuple(image.model_copy(update={"file": name}) for image, name in named)
        return self.model_copy(update={"images": images})


class BaseOpinion(BaseModel):
    why: str = Field(
        "",
        description="Why the image came to a person, and what the model doubts. A blind case "
        "keeps back any reason that would tell it from an audit.",
        examples=["The model is torn between 'cat' (48%) and 'dog' (41%)."],
    )
    captions: tuple[str, ...] = Field(
        (),
        description="For a study, what the model makes of each image alone.",
        exclude_if=lambda captions: not captions,
    )


class ModelIdentity(Result):
    name: str = Field(examples=["cifar10"])
    version: str = Field(description="A hash of all that decides the draws.", examples=["3f9c1a7e"])


class Uncertainty(Result):
    """Higher is less sure. A value that is not finite is null."""

    sigma_pred: float | None = Field(examples=[0.19])
    sigma_squared: float | None = Field(examples=[0.007])
    sigma_model: float | None = Field(examples=[0.05])
    variation_ratio: float | None = Field(examples=[0.27])
    predictive_entropy: float | None = Field(examples=[0.93])
    mutual_information: float | None = Field(examples=[0.09])


Unit = Literal["image", "group", "study", "group_of_studies"]
BY_GROUP: tuple[Unit, ...] = ("group", "group_of_studies")
COUNTING: dict[Unit, str] = {
    "image": "",
    "group": ", counting one random image from each group",
    "study": ", counting each study as one image",
    "group_of_studies": ", counting one random study from each group as an image",
}
GuardName = Literal["normal", "checking", "held", "unwatched"]
TargetKind = Literal["error", "missed", "false_negative", "false_positive"]
Prevalence = Annotated[
    dict[str, Annotated[float, Field(gt=0, le=1)]] | None,
    Field(
        description="The share of each named class in the population that the promise is about. "
        "Absent if that population is the one that the calibration images came from.",
        exclude_if=lambda prevalence: prevalence is None,
    ),
]


def describe_population(prevalence: Mapping[str, float] | None, unit: Unit) -> str:
    """A clause to end a promise with, or nothing if it is about the images as they come."""
    shares = [f"{share * 100:g}% '{label}'" for label, share in (prevalence or {}).items()]
    mix = f", in a population that is {' and '.join(shares)}" if shares else ""
    return mix + COUNTING[unit]


class Target(Result):
    kind: TargetKind = Field(
        description="`error`: the wrong share of accepted images, of one predicted label or of "
        "all. `missed`: the share of a true label that is accepted without it. "
        "`false_negative` and `false_positive`: 1 minus the label's sensitivity and 1 minus its "
        "specificity, among accepted images."
    )
    label: str | None = Field(None, examples=[None])
    max: float = Field(gt=0, lt=1, examples=[0.02])

    @property
    def screens(self) -> bool:
        """Whether it is a target for sensitivity or specificity."""
        return self.kind in ("false_negative", "false_positive")

    def describe(self) -> str:
        if self.screens:
            measure = "sensitivity" if self.kind == "false_negative" else "specificity"
            least = f"at least {(1 - self.max) * 100:g}%"
            return f"{measure} for '{self.label}' is {least} among accepted images"
        rate = f"at most {self.max * 100:g}%"
        if self.kind == "missed":
            return f"{rate} of true '{self.label}' images are accepted without that label"
        if self.label is None:
            return f"{rate} of accepted images are wrong"
        return f"{rate} of images accepted as '{self.label}' are not '{self.label}'"


class Guarantee(Result):
    confidence: float = Field(gt=0, lt=1, description="For all targets together.", examples=[0.95])
    targets: tuple[Target, ...]
    prevalence: Prevalence = None
    unit: Unit = Field(
        "image",
        description="`group`: the rates count one random image from each group, so large groups "
        "weigh no more than small ones, and the rate over all images can be higher. `study` and "
        "`group_of_studies` are the same two with studies in place of images.",
    )

    def describe(self) -> str:
        promises = ", and ".join(target.describe() for target in self.targets)
        # The share of a class that is missed is the same in any mix.
        needs_mix = any(target.kind != "missed" for target in self.targets)
        population = describe_population(self.prevalence if needs_mix else None, self.unit)
        limit = " Over all images, the rate can be worse." if self.unit in BY_GROUP else ""
        return f"With {self.confidence * 100:g}% confidence, {promises}{population}.{limit}"


class Screening(Result):
    """Two thresholds on one class's probability. An image between them is referred."""

    label: str = Field(examples=["pneumonia"])
    rule_out: float = Field(
        ge=0, le=1, description="Up to this, the answer is the likeliest other class."
    )
    rule_in: float = Field(ge=0, le=1, description="Above this, the answer is the class.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.rule_out > self.rule_in:
            raise ValueError("rule_out is above rule_in")
        return self

    def describe(self) -> str:
        return (
            f"It rules '{self.label}' out up to a probability of {self.rule_out:.6g}, "
            f"and in above {self.rule_in:.6g}."
        )


class Guard(Result):
    """How the service was watching the model when it answered."""

    state: GuardName = Field(
        description="`checking`: it audits more than usual, or uses a tighter threshold. `held`: "
        "every image is referred. `unwatched`: this answer is not stored, so nothing checks it. "
        "More may be added."
    )
    audit_rate: float = Field(
        description="The chance that an accepted image is also shown to a person.", examples=[0.02]
    )


class Referral(Result):
    refer: bool = Field(description="True when a person should look at the image.")
    reasons: tuple[str, ...] = Field(
        description="Any of `uncertain`, `inconclusive`, `unfamiliar`, `class_always_referred`, "
        "`uncertified`, `other_unit`, `non_finite` and `held`. More may be added.",
        examples=[["uncertain"]],
    )
    explanation: str = Field(examples=["The model is too unsure of this image to decide alone."])
    policy: str = Field(examples=["risk-2"])
    policy_version: str = Field(description="A hash of the whole rule.", examples=["b81d02c4"])
    score: str = Field(description="The one score that decides.", examples=["predictive_entropy"])
    value: float | None = Field(examples=[0.93])
    threshold: float | None = Field(description="Values above it are referred.", examples=[0.38])
    thresholds: dict[str, float | None] = Field(
        description="The same rule applied to each score in `uncertainty`; null with no solution.",
        examples=[{"sigma_pred": 0.08, "predictive_entropy": 0.38}],
    )
    calibrated: bool = Field(
        description="False when the thresholds were fitted for another T or unit."
    )
    guarantee: Guarantee | None
    screening: Screening | None = Field(
        None,
        description="Present only under a policy for sensitivity or specificity.",
        exclude_if=lambda screening: screening is None,
    )
    case: str | None = Field(None, description="The review case, if one was queued.")
    guard: Guard | None = Field(None, description="Null for an answer that no service gave.")


def held_back(referral: Referral, explanation: str) -> Referral:
    """The same, but referred whatever its policy decided, and with no promise."""
    changes = {"refer": True, "reasons": ("held", *referral.reasons), "guarantee": None}
    return referral.model_copy(update={**changes, "explanation": explanation})


class Novelty(Result):
    """How unlike the training images an image is. Higher is stranger."""

    value: float | None = Field(description="Null if it is not finite.", examples=[0.31])
    threshold: float = Field(description="Values above it are referred.", examples=[1.02])
