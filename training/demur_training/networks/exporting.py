"""From a torch network to a bundle that is checked against it."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from demur.bundles import HEAD, REFERENCE, TRUNK, Bundle
from demur.core.errors import ExportError
from demur.core.settings import read_settings
from demur.images import Pixels, Preprocessing
from demur.runtime.draws.masks import MaskSource
from demur.runtime.draws.noise_bank import NoiseBank
from demur.runtime.draws.reference import DRAWS_KEPT, probe, reference_file, relative_difference
from demur_training.graphs.splitting import split_graph
from demur_training.networks.tracing import MaskedNetwork, find_sites, trace
from demur_training.writing import add_file, write_bundle

TOLERANCE = 1e-4
DRAWS_AT_ONCE = 20
# Smaller tensors are not worth storing as float16.
FEWEST_VALUES = 2**16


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


def as_planes(pixels: Pixels) -> Tensor:
    return torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2).contiguous().float() / 255


@torch.no_grad()
def torch_draws(
    masked: MaskedNetwork, image: Tensor, banks: Sequence[NoiseBank], samples: int
) -> Tensor:
    """The (T, ...) logits of one (C, H, W) image, repeated for each draw and run by torch."""
    step = 1 if any(bank.site.target == "weights" for bank in banks) else DRAWS_AT_ONCE
    chunks = []
    for start in range(0, samples, step):
        stop = min(start + step, samples)
        masks = [torch.tensor(bank.masks(start, stop)) for bank in banks]
        masks = [
            m[0] if b.site.target == "weights" else m for m, b in zip(masks, banks, strict=True)
        ]
        chunks.append(masked(image.repeat(stop - start, 1, 1, 1), masks))
    return torch.cat(chunks)


def check_parity(masked: MaskedNetwork, bundle: Bundle, probes: Pixels) -> float:
    """Return the largest difference in any draw: in a probability, or as a share of a number."""
    manifest, samples = bundle.manifest, bundle.manifest.samples
    try:
        source = MaskSource(bundle, read_settings(device="cpu"))
        served = source.begin(probes).draw(np.arange(len(probes)), 0, samples)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ExportError(f"ONNX Runtime cannot run the exported network: {error}") from error
    expected = np.stack(
        [torch_draws(masked, image, source.banks, samples).numpy() for image in as_planes(probes)]
    )
    relative = relative_difference(served, expected)
    task = manifest.open_task()
    difference = relative_difference(task.to_draws(served), task.to_draws(expected))
    if not (difference <= TOLERANCE and relative <= TOLERANCE):
        raise ExportError(
            f"The exported network differs from torch by {max(difference, relative):.2g}, more "
            f"than {TOLERANCE:g}. Does it mix the images of a batch, or keep state between calls?"
        )
    if source.banks and (served == served[:, :1]).all():
        raise ExportError("The draws are all the same: the network's noise has no effect.")
    return difference


def reference_from_torch(masked: MaskedNetwork, bundle: Bundle) -> bytes:
    manifest = bundle.manifest
    banks = [NoiseBank(site, index, manifest.seed) for index, site in enumerate(manifest.noise)]
    samples = min(DRAWS_KEPT, manifest.samples)
    return reference_file(torch_draws(masked, as_planes(probe(bundle))[0], banks, samples).numpy())


def round_to_half(network: nn.Module) -> None:
    """Round a trained network's weights to float16, which halves its bundle."""
    # Export folds batch norm into the convolution before it, which would undo the rounding.
    for parent in list(network.modules()):
        layers = [item for item in parent.named_children() if not isinstance(item[1], nn.Identity)]
        for (first, conv), (second, norm) in itertools.pairwise(layers):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    for weights in network.parameters():
        weights.data.copy_(weights.half())


def narrow_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store weights at half the size, where that changes none of them.

    Each is cast back at the start of the graph, which ONNX Runtime does once, at load.
    """
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size < FEWEST_VALUES:
            continue
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float16)
        if (narrow == values).all():
            name, stored = tensor.name, f"{tensor.name}.float16"
            tensor.CopyFrom(numpy_helper.from_array(narrow, stored))
            model.graph.node.insert(
                0, helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT)
            )
    return model
