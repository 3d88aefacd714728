"""From a torch network to a bundle that is checked against it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from demur.bundles import HEAD, REFERENCE, TRUNK, Bundle
from demur.images import Pixels, Preprocessing
from demur_training.exporting.masks import MaskedNetwork, find_sites
from demur_training.exporting.parity import as_planes, check_parity, reference_from_torch
from demur_training.exporting.splitting import split_graph
from demur_training.exporting.storage import narrow_weights
from demur_training.exporting.tracing import trace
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
) -> tuple[Bundle, float]:
    """Write an uncalibrated bundle, and return it with its largest difference from torch.

    `network` is on the CPU and maps (N, C, H, W) in [0, 1] to logits. `probes` are two images.
    """
    network.eval()
    planes = as_planes(probes)
    sites = find_sites(network, planes)
    masked = MaskedNetwork(network).eval()
    graphs = split_graph(trace(masked, planes, sites), [site.input for site in sites])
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
    )
    difference = check_parity(masked, bundle, probes)
    return add_file(bundle, REFERENCE, reference_from_torch(masked, bundle)), difference
