"""The sources of draws. A draw is one of several answers that a model gives for an image.

A new source is a class that meets `DrawSource`, such as the short `StoredSource`. Name it in
`SOURCES` and in the manifest's `DrawSourceName`. `PassSource` adds views and members to any source.
Noise that a graph can apply needs no new source: Laplace draws are a head that takes Gaussian
noise.
"""

from collections.abc import Callable

from demur.bundles.bundle import Bundle
from demur.core.settings import Settings
from demur.runtime.draws.given import GivenSource
from demur.runtime.draws.masks import MaskSource
from demur.runtime.draws.passes import CascadeSource, PassSource
from demur.runtime.draws.source import DrawSource
from demur.runtime.draws.stored import StoredSource

# By the name in a bundle's manifest. The last argument overrides the drop rate; 0 means no noise.
SOURCES: dict[str, Callable[[Bundle, Settings, float | None], DrawSource]] = {
    "masks": MaskSource,
    "stored": StoredSource,
    "given": GivenSource,
}


def open_draws(bundle: Bundle, settings: Settings, rate: float | None = None) -> DrawSource:
    manifest = bundle.manifest
    members = [
        SOURCES[member.draws](bundle.member(number), settings, rate)
        for number, member in enumerate(manifest.members)
    ]
    source = PassSource(members, manifest.passes) if len(manifest.passes) > 1 else members[0]
    if manifest.cascade is None:
        return source
    return CascadeSource([source, open_draws(bundle.second, settings, rate)], manifest.samples)
