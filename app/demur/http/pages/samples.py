"""Pictures to try. The photographs are reduced copies of those in scikit-image's data folder."""

from collections.abc import Container
from dataclasses import dataclass

from demur.http.rendering import STATIC


@dataclass(frozen=True)
class Sample:
    file: str
    title: str
    credit: str
    # The shipped model that it is meant for, whichever model's page shows it.
    model: str | None = None

    def read(self) -> bytes:
        return (STATIC / "samples" / self.file).read_bytes()


SAMPLES = {
    "cat": Sample("cat.jpg", "Cat", "Stefan van der Walt, CC0"),
    "horse": Sample("horse.jpg", "Horse", "Andreas Preuss, CC0"),
    "rocket": Sample("rocket.jpg", "Rocket", "SpaceX, public domain"),
    "coffee": Sample("coffee.jpg", "Coffee", "Rachel Michetti, CC0"),
    "nuclei": Sample("nuclei.jpg", "Nuclei", "Caicedo et al., 2019 (BBBC038), CC0", model="nuclei"),
}


def samples_for(model: str, served: Container[str]) -> dict[str, Sample]:
    """A model's own samples, or else all those that some served model can take."""
    own = {key: sample for key, sample in SAMPLES.items() if sample.model == model}
    return own or {
        key: sample for key, sample in SAMPLES.items() if not sample.model or sample.model in served
    }
