"""A training step of the thesis's network, beside the same network in torch's own layers."""

import time

import numpy as np
import torch
from torch import nn

from demur_training.networks.layers import Noise, Normalise
from demur_training.networks.lenet import FILTERS, HIDDEN, lenet

BATCH, ROUNDS, RATE = 128, 7, 0.5


def plain():
    def block(inputs):
        return nn.Conv2d(inputs, FILTERS, 5), nn.Dropout(RATE), nn.MaxPool2d(2)

    dense = nn.Linear(FILTERS * 25, HIDDEN), nn.ReLU(), nn.Dropout(RATE), nn.Linear(HIDDEN, 10)
    return nn.Sequential(*block(3), *block(FILTERS), nn.Flatten(), *dense)


def seconds(network):
    images, labels = torch.rand(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))
    started = time.perf_counter()
    network.zero_grad()
    nn.functional.cross_entropy(network(images), labels).backward()
    return time.perf_counter() - started


def main():
    noise = Noise("bernoulli-dropout", RATE)
    networks = plain(), lenet(Normalise([0.5] * 3, [0.25] * 3), 32, 10, noise, "conv1")
    _warm_up, *rounds = ([seconds(network) for network in networks] for _ in range(ROUNDS + 1))
    low, median, high = np.quantile([theirs / ours for theirs, ours in rounds], [0, 0.5, 1])
    print(f"Forward and backward: {median:.1f}x as fast ({low:.1f}x to {high:.1f}x)")


if __name__ == "__main__":
    main()
