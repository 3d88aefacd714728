"""The sources of draws. A draw is one of several answers that a model gives for an image."""

from collections.abc import Callable

from demur.bundles.bundle import Bundle
from demur.draws.given import GivenSource
from demur.draws.masks import MaskSource
from demur.draws.source import DrawSource
from demur.draws.stored import StoredSource
from demur.settings import Settings

# By the name in a bundle's manifest. The last argument overrides the drop rate; 0 means no noise.
SOURCES: dict[str, Callable[[Bundle, Settings, float | None], DrawSource]] = {
    "masks": MaskSource,
    "stored": StoredSource,
    "given": GivenSource,
}
