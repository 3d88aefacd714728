"""Averaging a continued run's first and last weights, which often does better than either."""

import copy
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from demur_training.progress import say


def average_if_better(
    network: nn.Module, first_weights: Mapping[str, Tensor], brier: Callable[[], float]
) -> None:
    """Move `network` halfway back to `first_weights`, unless that raises its `brier()`."""
    trained_weights, trained = copy.deepcopy(network.state_dict()), brier()
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(first_weights[name], 0.5)
    if (averaged := brier()) < trained:
        say(f"Averaged with the earlier run: validation Brier {averaged:.4f}, from {trained:.4f}.")
    else:
        network.load_state_dict(trained_weights)
