"""Rewrites the head into a faster graph when it is loaded. Bundles keep the plain graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.bundles.manifest import NoiseSite
from demur.runtime.rewrites.convolution import mask_the_weights, rewrite_convolution
from demur.runtime.rewrites.editor import Editor
from demur.runtime.rewrites.grid import DRAWS, IMAGES, Preparation, add_grid_inputs, tile


def rewrite_head(
    graph: bytes, sites: Sequence[NoiseSite], rate: float | None, cheaper_forms: bool
) -> tuple[bytes, dict[str, Preparation]]:
    """Return the graph to run, and a function for each mask that it takes in a new layout."""
    editor = Editor(graph)
    on_units = {site.input: site for site in sites if site.target == "units"}
    activations = [name for name in editor.inputs if name not in {site.input for site in sites}]
    add_grid_inputs(editor)
    preparations: dict[str, Preparation] = {}
    for name in activations:
        preparations |= mask_the_weights(editor, name, on_units)
        if cheaper_forms:
            preparations |= rewrite_convolution(editor, name, on_units, rate)
    for name in (*activations, *on_units):
        tile(editor, name, by_image=name in activations)
    return editor.finish(), preparations
