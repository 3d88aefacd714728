from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from demur_training.data import Split
from demur_training.make.training.epochs import start_training, train_epoch
from demur_training.make.training.plan import Plan
from demur_training.networks.batches import Batches
from demur_training.options import TrainOptions
from demur_training.tasks.classification.fitting import ClassFitting


def test_stale_statistics_of_batch_norm_do_not_outlast_a_short_run():
    network, device = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)), torch.device("cpu")
    network[0].running_var.fill_(1e4)
    inputs = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
    examples = Batches(inputs, (inputs[:, 0] > 0).astype(np.int64), np.arange(600))
    options = TrainOptions("data", None, optimiser="sgd", epochs=1, batch_size=100, augment="none")
    images = SimpleNamespace(sizes={Split.TRAINING: 600}, fitting=ClassFitting(("a", "b")))
    plan = Plan(options, images)
    optimisation = start_training(network, examples, plan, device)
    train_epoch(network, examples, plan, optimisation, 0, device)
    assert network[0].running_var.tolist() == pytest.approx([1, 1], abs=0.4)
    assert network[0].momentum == 0.1
