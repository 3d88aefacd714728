"""The prices of looks and errors, and the one sum that the report, the pages and the API show."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, computed_field

from demur.core.assessment import Prevalence, describe_population
from demur.core.labels import classes_in

HIGHEST_PRICE = 1e12
CLASSES_NAMED = 8
Price = Annotated[float, Field(ge=0, le=HIGHEST_PRICE)]
# Wrong answers, by the key of the true classes that they lack. That is empty if there is none.
Errors = Mapping[str, float]


class Prices(BaseModel):
    """In any one currency."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    review: Price = Field(gt=0, description="Of one look by one person.")
    by_class: dict[str, Price] = Field({}, description="Of a wrong answer, by its true class.")
    other: Price = Field(description="Of any other wrong answer.")
    # How the service was expected to run. The monitor goes by how it does.
    audit_rate: float = Field(0, ge=0, le=1)
    readers: int = Field(1, ge=1)
    prevalence: Prevalence = None

    def of_error(self, lacking: str) -> float:
        """An answer that lacks several true classes is one error, and costs the dearest."""
        each = (self.by_class.get(label, self.other) for label in classes_in(lacking))
        return max(each, default=self.other)

    @property
    def dearest(self) -> float:
        return max([self.other, *self.by_class.values()])

    def describe(self) -> str:
        named = [f"{price:,.12g} if it misses '{name}'" for name, price in self.by_class.items()]
        if len(named) > CLASSES_NAMED:
            named[CLASSES_NAMED:] = [f"its own price for {len(named) - CLASSES_NAMED} more classes"]
        errors = ", ".join([*named, f"{'and otherwise ' if named else ''}{self.other:,.12g}"])
        return f"A look costs {self.review:,.12g}. An accepted wrong answer costs {errors}."

    def describe_use(self) -> str:
        readers = f", and {self.readers} people read each case" if self.readers > 1 else ""
        mix = describe_population(self.prevalence, "image")
        return f"Audits take {self.audit_rate * 100:g}% of accepted images{readers}{mix}."


class Costs(BaseModel):
    """Each is for 1,000 images. Reviewers are taken to be right."""

    model_config = ConfigDict(frozen=True)

    policy: float = Field(description="Its looks, audits included, and its accepted errors.")
    reviewing_everything: float
    reviewing_nothing: float | None = Field(
        description="If all its answers went out unseen. Null until a referral has a verdict."
    )

    @computed_field(description="Negative for a loss.")  # type: ignore[prop-decorator]
    @property
    def saved_against_everything(self) -> float:
        return self.reviewing_everything - self.policy

    @computed_field(description="Negative for a loss.")  # type: ignore[prop-decorator]
    @property
    def saved_against_nothing(self) -> float | None:
        return None if self.reviewing_nothing is None else self.reviewing_nothing - self.policy

    @property
    def is_loss(self) -> bool:
        savings = self.saved_against_everything, self.saved_against_nothing
        return any(saving is not None and saving < 0 for saving in savings)

    def describe(self) -> str:
        return (
            f"It costs {money(self.policy)} for 1,000 images: "
            f"{saving(self.saved_against_everything)} against reviewing everything, and "
            f"{saving(self.saved_against_nothing)} against reviewing nothing."
        )


def add_up(
    prices: Prices, images: float, cases: float, accepted: Errors, referred: Errors | None
) -> Costs:
    """`cases` are the images that people see, and the last two are the wrong answers."""

    def for_a_thousand(amount: float) -> float:
        # Rounding keeps the noise of a sum from showing as a loss.
        return float(f"{1_000 * amount / images:.10g}")

    def price(errors: Errors) -> float:
        return sum(prices.of_error(lacking) * amount for lacking, amount in errors.items())

    case, slipped = prices.review * prices.readers, price(accepted)
    return Costs(
        policy=for_a_thousand(case * cases + slipped),
        reviewing_everything=for_a_thousand(case * images),
        reviewing_nothing=None if referred is None else for_a_thousand(slipped + price(referred)),
    )


def money(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def saving(amount: float | None) -> str:
    if amount is None:
        return "not known yet"
    if amount == 0:
        return "no saving"
    return f"a saving of {money(amount)}" if amount > 0 else f"a LOSS of {money(-amount)}"
