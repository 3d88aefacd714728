"""Averaging a continued run's first and last weights, which often does better than either."""

import copy
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from demur_training.make.fitting.tasks.task import Validation
from demur_training.progress import say


def average_if_better(
    network: nn.Module, first_weights: Mapping[str, Tensor], validate: Callable[[], Validation]
) -> None:
    """Move `network` halfway back to `first_weights`, unless that validates worse."""
    trained_weights, trained = copy.deepcopy(network.state_dict()), validate()
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(first_weights[name], 0.5)
    if (averaged := validate()).loss < trained.loss:
        say(f"Averaged with the earlier run: validation {averaged.words}, from {trained.words}.")
    else:
        network.load_state_dict(trained_weights)
