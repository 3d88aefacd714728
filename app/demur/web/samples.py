"""Pictures to try. They are reduced copies of those in scikit-image's data folder."""

from dataclasses import dataclass

from demur.web import STATIC


@dataclass(frozen=True)
class Sample:
    file: str
    title: str
    credit: str

    def read(self) -> bytes:
        return (STATIC / "samples" / self.file).read_bytes()


SAMPLES = {
    "cat": Sample("cat.jpg", "Cat", "Stefan van der Walt, CC0"),
    "horse": Sample("horse.jpg", "Horse", "Andreas Preuss, CC0"),
    "rocket": Sample("rocket.jpg", "Rocket", "SpaceX, public domain"),
    "coffee": Sample("coffee.jpg", "Coffee", "Rachel Michetti, CC0"),
}
