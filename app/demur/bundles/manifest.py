"""The two JSON files of a bundle."""

import hashlib
import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from demur.bundles.passes import MOST_MEMBERS, MOST_VIEWS, UNCHANGED, Pass, View, deal_passes
from demur.core.anomaly_scale import AnomalyScale
from demur.core.costs import Costs
from demur.core.errors import OptionError
from demur.core.policy import Policy
from demur.images import Preprocessing
from demur.tasks import DEFAULT_TASK, TaskName, open_task
from demur.tasks.task import Task

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
THRESHOLDS = "thresholds.json"
TRUNK = "trunk.onnx"
HEAD = "head.onnx"
TABLE = "table.json"
FAMILIARITY = "familiarity.npz"
EXAMPLES = "examples.npz"
REFERENCE = "reference.npy"
FINGERPRINTS = "fingerprints.npz"
READING = "reading.json"
MODEL_CARD = "MODEL_CARD.md"
REPORT = "report.html"
METRICS = "metrics.json"
# The files of a cascade's second model have this before their own names.
SECOND = "then-"

DrawSourceName = Literal["masks", "stored", "given"]
# The files that tell one model from another, for each kind of source.
MODEL_FILES: dict[DrawSourceName, tuple[str, ...]] = {
    "masks": (TRUNK, HEAD),
    "stored": (TRUNK,),
    "given": (TABLE,),
}

# An ONNX file holds 2 GB at most.
LARGEST_MASK = 2**29
PLAIN_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
PlainName = Annotated[str, Field(pattern=PLAIN_NAME)]


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def member_file(name: str, member: int) -> str:
    """The first member's graph is `trunk.onnx`, the second's `trunk-2.onnx`."""
    return name.replace(".", f"-{member + 1}.") if member else name


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class NoiseSite(_Stored):
    """One mask that the head takes as an input."""

    input: str
    target: Literal["units", "weights"]
    distribution: Literal["bernoulli", "gaussian"]
    rate: float = Field(ge=0, lt=1)
    shape: tuple[PositiveInt, ...] = Field(description="Of one draw, with no batch axis.")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if math.prod(self.shape) > LARGEST_MASK:
            raise ValueError("the mask is larger than any tensor that a graph can hold")
        return self


class Member(_Stored):
    """One network of an ensemble."""

    draws: DrawSourceName
    noise: tuple[NoiseSite, ...]


class Cascade(_Stored):
    """A second model, with pixels, members and views of its own, for the images that need it."""

    second: "Manifest"
    gate: Policy = Field(
        description="A policy of the first model. What it refers goes on to the second."
    )


class Manifest(_Stored):
    format_version: Literal[1, 2, 3] = 3
    task: TaskName = DEFAULT_TASK
    classes: tuple[str, ...]
    error_limit: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="What makes an answer wrong: a mask's least Dice, or a number's tolerance.",
        exclude_if=lambda limit: limit is None,
    )
    task_settings: dict[str, Any] = Field(
        {}, description="Its task says what they are.", exclude_if=lambda settings: not settings
    )
    normal: bool = Field(
        False,
        description="Whether it knows only its first class, and all else is the second.",
        exclude_if=lambda normal: not normal,
    )
    anomaly_scale: AnomalyScale | None = Field(
        None,
        description="For a model that runs elsewhere and gives a raw anomaly score.",
        exclude_if=lambda scale: scale is None,
    )
    # None for a model that runs elsewhere. Code that needs images reads `preprocessing` below.
    image_input: Preprocessing | None = Field(alias="preprocessing")
    draws: DrawSourceName = "masks"
    method: str | None = Field(None, description="How an imported model got its draws, for people.")
    noise: tuple[NoiseSite, ...]
    # Those after the first network, which `draws` and `noise` describe, and the unchanged image.
    further_members: tuple[Member, ...] = Field((), max_length=MOST_MEMBERS - 1)
    further_views: tuple[View, ...] = Field((), max_length=MOST_VIEWS - 1)
    cascade: Cascade | None = Field(None, exclude_if=lambda cascade: cascade is None)
    samples: int = Field(ge=1, le=100_000)
    seed: int = Field(ge=0)
    feature_groups: tuple[PositiveInt, ...] = Field(description="Widths in the trunk's features.")
    files: dict[PlainName, str] = Field(description="SHA-256 of each file that serving reads.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.classes)) != len(self.classes):
            raise ValueError("two classes have the same name")
        if (self.normal or self.anomaly_scale) and len(self.classes) != 2:
            raise ValueError("a model of good parts has two classes")
        if not set(self.model_files) <= self.files.keys():
            raise ValueError(f"files must list {' and '.join(self.model_files)}")
        if any(self.takes_images == (member.draws == "given") for member in self.members):
            raise ValueError("preprocessing must be null if the draws are given, and only then")
        return self

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        self.open_task().check_model(self.image_input, len(self.views))
        return self

    @model_validator(mode="after")
    def _check_passes(self) -> Self:
        form = self.image_input
        if len(self.passes) > self.samples:
            raise ValueError("samples must give each member a draw of each view")
        if len(self.passes) > 1 and form is None:
            raise ValueError("views and members need a model that takes images")
        if form and form.width != form.height and any(view.turns % 2 for view in self.views):
            raise ValueError("only a square image can be given a quarter turn")
        return self

    @model_validator(mode="after")
    def _check_cascade(self) -> Self:
        if self.cascade is None:
            return self
        second, gate = self.cascade.second, self.cascade.gate
        if second.cascade:
            raise ValueError("a cascade has only two models")
        if not all(
            each.takes_images and each.open_task().picks_one_label for each in (self, second)
        ):
            raise ValueError("a cascade is of models that give an image one class")
        if set(second.classes) != set(self.classes) or second.samples != self.samples:
            raise ValueError("the models of a cascade must have the same classes and samples")
        if any(self.files.get(SECOND + name) != digest for name, digest in second.files.items()):
            raise ValueError("files must list those of the second model")
        if len({FAMILIARITY in each.files for each in (self, second)}) > 1:
            raise ValueError(f"both models of a cascade have a {FAMILIARITY}, or neither")
        if gate.unfamiliar_above is not None and FAMILIARITY not in self.files:
            raise ValueError(f"the gate needs a {FAMILIARITY}")
        if gate.stopping and gate.stopping.after[-1] >= self.samples:
            raise ValueError("the gate stops after more draws than there are")
        return self

    def open_task(self) -> Task:
        return open_task(self.task, self.classes, self.error_limit, self.task_settings)

    @property
    def catch_all(self) -> str | None:
        """The class of whatever is not a good part, if it knows only those."""
        return self.classes[1] if self.normal else None

    @property
    def members(self) -> tuple[Member, ...]:
        return Member(draws=self.draws, noise=self.noise), *self.further_members

    @property
    def views(self) -> tuple[View, ...]:
        return UNCHANGED, *self.further_views

    @property
    def passes(self) -> tuple[Pass, ...]:
        return deal_passes(len(self.members), self.views, self.samples)

    @property
    def model_files(self) -> list[str]:
        return [
            member_file(name, number)
            for number, member in enumerate(self.members)
            for name in MODEL_FILES[member.draws]
        ]

    @property
    def takes_images(self) -> bool:
        return self.image_input is not None

    @property
    def preprocessing(self) -> Preprocessing:
        """Raises an `OptionError` for a model that takes no images."""
        if self.image_input is None:
            raise self.no_images_error()
        return self.image_input

    @staticmethod
    def no_images_error() -> OptionError:
        return OptionError(
            "This model runs elsewhere, so it takes its probabilities and not images: send "
            "them to /v1/assess, or give a table of them to calibrate and evaluate.",
            code="model_takes_scores",
        )

    @property
    def intensity_range(self) -> tuple[float, float] | None:
        return self.image_input.intensity_range if self.image_input else None

    @property
    def version(self) -> str:
        deciding = {"task", "error_limit", "task_settings", "classes"}
        deciding |= {"image_input", "draws", "noise", "seed"}
        deciding |= {"normal", "anomaly_scale"}
        if len(self.passes) > 1:
            # T then decides which pass each draw comes from.
            deciding |= {"further_members", "further_views", "samples"}
        # Defaults are left out so that a field added later keeps old bundles' versions.
        settings = self.model_dump(mode="json", include=deciding, exclude_defaults=True)
        parts: list[object] = [settings, *(self.files[name] for name in self.model_files)]
        if self.cascade:
            second, gate = self.cascade.second, self.cascade.gate
            # The first model's check has a say in which images go on, and so in the answers.
            checks = [each.files.get(FAMILIARITY) for each in (self, second)]
            stop = gate.model_dump(mode="json", exclude_defaults=True)
            parts += [second.version, stop, checks, self.samples]
        return short_hash(parts)


Cascade.model_rebuild()


class Thresholds(_Stored):
    """The policies, and what they were fitted for."""

    model_version: str
    samples: int
    familiarity: str | None = Field(description="SHA-256 of the check for unfamiliar images.")
    default: PlainName
    default_was_asked_for: bool = Field(
        False,
        description="The owner chose a default that has no limit on error.",
        exclude_if=lambda asked: not asked,
    )
    policies: dict[PlainName, Policy]
    # Under `Bundle.costs_key`, so that pricing a policy does not change its version.
    costs: dict[str, Costs] = Field({}, exclude_if=lambda costs: not costs)

    @model_validator(mode="after")
    def _check_default(self) -> Self:
        if self.default not in self.policies:
            raise ValueError(f"the default policy '{self.default}' is not among the policies")
        return self
