"""What must hold of every network that `demur train` builds."""

import numpy as np
import onnx
import torch

from demur.images import Preprocessing
from demur_training.networks.exporting import export_network
from tests.support.predictors import draws, unchecked


def check_learns_and_exports(network, side, distributions, folder):
    pixels = np.random.default_rng(0).integers(256, size=(8, side, side, 3), dtype=np.uint8)
    planes = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    torch.nn.functional.cross_entropy(network(planes), torch.arange(8)).backward()
    assert all(w.grad.abs().sum() > 0 for w in network.parameters() if w.requires_grad)

    form = Preprocessing(width=side, height=side)
    bundle, difference = export_network(network, folder, "0123456789", form, pixels[:2], samples=6)
    assert difference < 1e-4
    on_units, on_weights = distributions
    kinds = {(site.target, site.distribution) for site in bundle.manifest.noise}
    assert kinds == {kind for kind in [("units", on_units), ("weights", on_weights)] if kind[1]}
    for name in ("trunk.onnx", "head.onnx"):
        operators = {node.op_type for node in onnx.load(folder / name).graph.node}
        assert not [name for name in operators if "Random" in name or name == "Dropout"]

    predictor = unchecked(bundle)
    together, alone = (draws(predictor, batch) for batch in (pixels, pixels[5:6]))
    assert len(np.unique(alone[0], axis=0)) == 6
    assert np.abs(together[5] - alone[0]).max() < 1e-5
