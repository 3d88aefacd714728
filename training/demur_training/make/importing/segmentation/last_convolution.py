"""Finding the convolution that gives a segmentation network's logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

from demur.runtime.session import open_session
from demur.runtime.trunk import PIXELS
from demur_training.make.graphs.builder import cut_model, needed_nodes
from demur_training.make.importing.last_layer import TOLERANCE
from demur_training.make.importing.network import LOGITS, Network, probe_planes

# Other ways of enlarging move a smooth map by less than this share of its spread.
LOOSE_TOLERANCE = 0.5


@dataclass(frozen=True)
class LastConvolution:
    """The network's logits are this convolution of `tensor`, perhaps enlarged."""

    tensor: str
    output: str
    # (K, D, height, width). Where the network gives one number, the first class's are zeros.
    kernel: NDArray[np.float32]
    attributes: dict[str, Any]
    gives_one_number: bool
    # Whether the network enlarges its logits as Demur would, so that draws can stay coarse.
    enlarges_alike: bool

    @property
    def is_pointwise(self) -> bool:
        plain = {"strides": [1, 1], "pads": [0] * 4}
        return self.kernel.shape[2:] == (1, 1) and all(
            self.attributes.get(name, value) == value for name, value in plain.items()
        )


def find_last_convolution(network: Network) -> LastConvolution | None:
    model, graph = network.graph, network.graph.graph
    nodes = [node for node in needed_nodes(graph.node, [LOGITS], ()) if node.op_type == "Conv"]
    if not nodes:
        return None
    node = nodes[-1]
    wanted = [node.input[0], node.input[1], node.output[0], LOGITS]
    part = cut_model(model, graph.node, graph.input, [onnx.ValueInfoProto(name=n) for n in wanted])
    planes = probe_planes(network.preprocessing, network.fixed_batch or 1)
    session = open_session(part.SerializeToString(), "cpu", None)
    inputs, kernel, coarse, logits = (
        np.asarray(values, np.float32) for values in session.run(wanted, {PIXELS: planes})
    )
    if gives_one_number := len(kernel) == 1:
        kernel = np.concatenate([np.zeros_like(kernel), kernel])
        coarse = np.concatenate([np.zeros_like(coarse), coarse], axis=1)
    if kernel.ndim != 4 or kernel.shape[:2] != (logits.shape[1], inputs.shape[1]):
        return None
    size = logits.shape[:1:-1]
    enlarged = [
        Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in coarse[0]
    ]
    error = np.array(enlarged) - logits[0]
    if error.std() > LOOSE_TOLERANCE * logits[0].std():
        return None
    return LastConvolution(
        node.input[0],
        node.output[0],
        kernel,
        {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
        gives_one_number,
        enlarges_alike=bool(np.abs(error).max() <= TOLERANCE * logits[0].std()),
    )
