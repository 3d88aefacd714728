"""Turning the stored head into the one that runs. Bundles keep the plain graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.engine.rewrites.convolution import rewrite_convolution
from demur.engine.rewrites.editor import Editor
from demur.engine.rewrites.grid import DRAWS, IMAGES, Preparation, open_grid, tile
from demur.manifest import NoiseSite

__all__ = ["DRAWS", "IMAGES", "Preparation", "RunnableHead", "rewrite_head"]


@dataclass(frozen=True)
class RunnableHead:
    graph: bytes
    # For the masks that the graph does not take as they come.
    preparations: dict[str, Preparation]


def rewrite_head(
    graph: bytes, sites: Sequence[NoiseSite], rate: float | None, cheaper_forms: bool
) -> RunnableHead:
    editor = Editor(graph)
    on_units = {site.input: site for site in sites if site.target == "units"}
    activations = [name for name in editor.inputs if name not in {site.input for site in sites}]
    grid = open_grid(editor)
    preparations: dict[str, Preparation] = {}
    for name in activations if cheaper_forms else ():
        preparations |= rewrite_convolution(editor, grid, name, on_units, rate)
    for name in (*activations, *on_units):
        tile(editor, grid, name, by_image=name in activations)
    return RunnableHead(editor.finish(), preparations)
