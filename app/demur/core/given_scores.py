"""What a model that runs elsewhere said of one image, as `/v1/assess` takes it."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator


class _Input(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class GivenDraws(_Input):
    classes: list[str] = Field(examples=[["cat", "dog"]])
    values: list[list[FiniteFloat]] = Field(
        min_length=1,
        description="One row a draw, with a probability for each of `classes`.",
        examples=[[[0.9, 0.1], [0.7, 0.3]]],
    )

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a class is named twice")
        for number, row in enumerate(self.values, start=1):
            if len(row) != len(self.classes):
                raise ValueError(
                    f"draw {number} has {len(row)} values for {len(self.classes)} classes"
                )
        return self


class Scores(_Input):
    """Holds one of `probabilities`, `draws` and `anomaly_score`."""

    probabilities: dict[str, FiniteFloat] | None = Field(None, examples=[{"cat": 0.8, "dog": 0.2}])
    draws: GivenDraws | None = Field(None, examples=[None])
    anomaly_score: FiniteFloat | None = Field(
        None,
        description="For a model imported with `--normal`: the raw score, as in its table.",
        examples=[None],
        exclude_if=lambda score: score is None,
    )

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if [self.probabilities, self.draws, self.anomaly_score].count(None) != 2:
            raise ValueError("give either probabilities or draws, or else an anomaly_score")
        return self

    @property
    def classes(self) -> list[str]:
        return self.draws.classes if self.draws else list(self.probabilities or ())

    @property
    def rows(self) -> list[list[float]]:
        """In the order of `classes`. Plain probabilities are a single row."""
        return self.draws.values if self.draws else [list((self.probabilities or {}).values())]
