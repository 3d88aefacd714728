import numpy as np
import pytest
import torch
from torch import nn

from demur_training.make.training.epochs import Schedule, start_training, train_epoch
from demur_training.make.training.optimisers import plain_sgd
from demur_training.networks.batches import Examples
from demur_training.tasks.classification.fitting import Classification


def test_stale_statistics_of_batch_norm_do_not_outlast_a_short_run():
    network, device = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)), torch.device("cpu")
    network[0].running_var.fill_(1e4)
    inputs = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
    examples = Examples(inputs, (inputs[:, 0] > 0).astype(np.int64), np.arange(600))
    schedule = Schedule(1, 100, (), 0, plain_sgd, Classification(("a", "b")))
    optimisation = start_training(network, examples, schedule, device)
    train_epoch(network, examples, schedule, optimisation, 0, device)
    assert network[0].running_var.tolist() == pytest.approx([1, 1], abs=0.4)
    assert network[0].momentum == 0.1
