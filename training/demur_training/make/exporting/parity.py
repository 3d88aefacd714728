"""Export's check of itself, against the unsplit torch network."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from demur.core.bundles import Bundle
from demur.core.errors import ExportError
from demur.core.settings import read_settings
from demur.images import Pixels
from demur.runtime.draws.masks import MaskSource
from demur.runtime.draws.noise_bank import NoiseBank
from demur.runtime.draws.reference import DRAWS_KEPT, probe, reference_file, relative_difference
from demur.tasks import open_task
from demur_training.make.exporting.masks import MaskedNetwork

TOLERANCE = 1e-4
DRAWS_AT_ONCE = 20


def as_planes(pixels: Pixels) -> Tensor:
    return torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2).contiguous().float() / 255


@torch.no_grad()
def tiled_logits(
    masked: MaskedNetwork, image: Tensor, banks: Sequence[NoiseBank], samples: int
) -> Tensor:
    """The (T, ...) logits of one (C, H, W) image, tiled and sent whole through torch."""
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
        [tiled_logits(masked, image, source.banks, samples).numpy() for image in as_planes(probes)]
    )
    relative = relative_difference(served, expected)
    task = open_task(manifest.task, manifest.classes, manifest.error_limit)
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
    return reference_file(tiled_logits(masked, as_planes(probe(bundle))[0], banks, samples).numpy())
