"""From a torch network to a bundle that is checked against it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from demur.core.bundles import HEAD, REFERENCE, TRUNK, Bundle
from demur.images import Pixels, Preprocessing
from demur.runtime.draws.reference import probe
from demur_training.make.exporting.masks import MaskedNetwork, find_sites
from demur_training.make.exporting.parity import as_planes, check_parity, reference_from_torch
from demur_training.make.exporting.splitting import split_graph
from demur_training.make.exporting.storage import narrow_weights
from demur_training.make.exporting.tracing import trace
from demur_training.writing import add_file, write_bundle


@torch.no_grad()
def export_network(
    network: nn.Module,
    folder: Path,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    probes: Pixels,
    samples: int = 100,
    seed: int = 0,
    **task: Any,
) -> tuple[Bundle, float]:
    """Write an uncalibrated bundle, and return it with its largest difference from torch.

    `network` is on the CPU and maps (N, C, H, W) in [0, 1] to logits. `probes` are two images.
    `task` holds the manifest's `task` and `error_limit`, unless the network classifies.
    """
    network.eval()
    planes = as_planes(probes)
    sites = find_sites(network, planes)
    masked = MaskedNetwork(network).eval()
    graphs = split_graph(
        trace(masked, planes, sites, any_size=preprocessing.tiled), [site.input for site in sites]
    )
    halves = {TRUNK: graphs.trunk, HEAD: graphs.head}
    bundle = write_bundle(
        folder,
        {name: narrow_weights(graph).SerializeToString() for name, graph in halves.items()},
        classes=tuple(classes),
        preprocessing=preprocessing,
        noise=sites,
        samples=samples,
        seed=seed,
        feature_groups=graphs.feature_groups,
        **task,
    )
    difference = check_parity(masked, bundle, probes)
    if preprocessing.tiled:  # The graphs must hold at more than one size.
        difference = max(difference, check_parity(masked, bundle, probe(bundle)))
    return add_file(bundle, REFERENCE, reference_from_torch(masked, bundle)), difference
