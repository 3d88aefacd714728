"""A pretrained vision transformer that describes each patch of an image."""

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.core.errors import ExportError, OptionError
from demur.images import Pixels
from demur.runtime.draws.reference import relative_difference
from demur.runtime.trunk import PIXELS
from demur_training.graphs.network import LOGITS
from demur_training.graphs.probing import run_part
from demur_training.networks.exporting import TOLERANCE, as_planes
from demur_training.networks.pretrained import Backbone
from demur_training.networks.tracing import MaskedNetwork, trace

# The layers that are read, as shares of the depth. Both were chosen on validation images.
DEPTHS = (0.75, 1)
# Parts differ in their whole texture, so most of an image's mean is taken from each of its patches.
# The rest still tells another kind of part.
MEAN_REMOVED = 0.75


class Patches(Backbone):
    """From [0, 1] pixels to (N, patches, width), row by row."""

    def __init__(self, net: str) -> None:
        library, _, name = net.partition(":")
        refusal = f"--normal takes a vision transformer as --net hf:NAME, and '{net}' is none."
        if library != "hf":
            raise OptionError(refusal)
        super().__init__(name)
        config = self.model.config
        is_plain = hasattr(self.model, "layernorm") and not hasattr(config, "depths")
        if not (is_plain and isinstance(getattr(config, "patch_size", None), int)):
            raise OptionError(refusal)
        self.patch_side: int = config.patch_size
        for layer in self.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0  # Or export would take it for noise.
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        layers = self.run(pixels, output_hidden_states=True).hidden_states
        count = (pixels.shape[2] // self.patch_side) * (pixels.shape[3] // self.patch_side)
        described = []
        for depth in DEPTHS:
            # Tokens for the whole image come before those of the patches.
            tokens = layers[round(depth * (len(layers) - 1))][:, -count:]
            described.append(functional.normalize(self.model.layernorm(tokens), dim=2))
        patches = torch.cat(described, 2)
        return patches - MEAN_REMOVED * patches.mean(1, keepdim=True)

    @torch.no_grad()
    def export(self, probes: Pixels) -> tuple[onnx.ModelProto, float]:
        """The graph from `PIXELS` to `LOGITS`, and its difference from torch on two images."""
        planes = as_planes(probes)
        graph = trace(MaskedNetwork(self).eval(), planes, [])
        (found,) = run_part(graph, {PIXELS: planes.numpy()}, [LOGITS])
        difference = relative_difference(found, self(planes).numpy())
        if not difference <= TOLERANCE:
            raise ExportError(f"The exported backbone differs from torch by {difference:.2g}.")
        return graph, difference
