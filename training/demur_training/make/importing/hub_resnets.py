"""Building a ResNet backbone of timm with transformers' own ResNet, which computes the same.

DETR and its first relatives name such a backbone. timm needs a torchvision that was built for the
installed torch, which is much to ask for that.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.models.resnet.configuration_resnet import ResNetConfig

BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
FORMS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **BASIC},
    "resnet34": {"depths": [3, 4, 6, 3], **BASIC},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}
PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
STEM = re.compile(r"(?<=\.model\.)(conv|bn)1(?=\.)")
BLOCK = re.compile(r"(?<=\.model\.)layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|downsample\.(\d))(?=\.)")


def own_resnet(of_timm: Any) -> Any | None:
    """The config for the same network as this one of a timm backbone. None if there is none."""
    stages = list(of_timm.out_indices)
    is_plain = of_timm.num_channels == 3 and not getattr(of_timm, "output_stride", None)
    if of_timm.backbone not in FORMS or not is_plain or min(stages) < 1:
        return None
    resnet: Any = ResNetConfig
    return resnet(**FORMS[of_timm.backbone], out_indices=stages)


def renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def in_stem(found: re.Match[str]) -> str:
        return f"embedder.embedder.{PARTS[found[1]]}"

    def in_block(found: re.Match[str]) -> str:
        stage, block, part, layer, of_shortcut = found.groups()
        place = "shortcut" if of_shortcut else f"layer.{int(layer) - 1}"
        kind = PARTS[part or of_shortcut]
        return f"encoder.stages.{int(stage) - 1}.layers.{block}.{place}.{kind}"

    return {BLOCK.sub(in_block, STEM.sub(in_stem, name)): each for name, each in weights.items()}
