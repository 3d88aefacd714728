"""Rounding a trained network's weights to float16, which halves its bundle."""

import itertools

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def round_to_half(network: nn.Module) -> None:
    # Export folds batch norm into the convolution before it, which would undo the rounding.
    for parent in list(network.modules()):
        layers = [item for item in parent.named_children() if not isinstance(item[1], nn.Identity)]
        for (first, conv), (second, norm) in itertools.pairwise(layers):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    for weights in network.parameters():
        weights.data.copy_(weights.half())
