"""Training for several findings: the network, what unknown ones do, and the whole command."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy.special import expit

import demur as package
from demur_training.networks import resnet
from demur_training.networks.layers import NO_NOISE, Noise, Normalise
from demur_training.tasks.multilabel import network
from demur_training.tasks.multilabel.fitting import FindingFitting, MostlyFindings, best_correction
from tests.support.data import demur
from tests.support.findings import COLOURS, write_findings
from tests.support.networks import check_learns_and_exports


@pytest.fixture
def build(monkeypatch):
    """The network, with random weights in place of the download."""
    torch.manual_seed(0)
    block = torch.nn.Sequential(resnet.Block(64, 64), resnet.Block(64, 64))
    weights = defaultdict(lambda: torch.ones(64), {"conv1.weight": torch.randn(64, 3, 7, 7) / 10})
    weights |= {f"layer1.{name}": tensor for name, tensor in block.state_dict().items()}
    monkeypatch.setattr(resnet, "download_weights", lambda: weights)
    return lambda noise: network.on_resnet(1, Normalise([0] * 3, [1] * 3), 64, 10, noise, "hidden")


@torch.no_grad()
def test_a_logit_is_the_mean_of_the_findings_strongest_positions(build):
    built, images = build(NO_NOISE).eval(), torch.rand(2, 3, 24, 24)
    maps, layer = built.hidden(built.backbone(images)), built.output[-1]
    everywhere = torch.einsum("kd,ndhw->nkhw", layer.weight, maps).flatten(2)
    expected = everywhere.sort().values[..., -network.POSITIONS :].mean(2) + layer.bias
    assert torch.allclose(built(images), expected, atol=1e-5)


def test_the_network_learns_and_exports(build, tmp_path):
    built = build(Noise("bernoulli-dropout", 0.1))
    check_learns_and_exports(built, 24, ("bernoulli", None), tmp_path)


def test_unknown_findings_teach_nothing():
    logits, marks = torch.zeros(2, 2, requires_grad=True), torch.tensor([[1, -1], [-1, 0]])
    FindingFitting(("a", "b")).loss(logits, marks).backward()
    assert logits.grad.sign().tolist() == [[-1, 0], [0, 1]]


def test_rare_findings_fill_most_of_an_epoch_and_tempering_undoes_that():
    marks = (np.arange(300)[:, None] < 30).astype(np.int8)
    visits = MostlyFindings(None, marks, np.arange(300)).visits
    assert (len(visits), marks[visits].sum()) == (300, 200)

    generator = np.random.default_rng(0)
    honest = generator.normal(-2, 2, (20_000, 2))
    marks = (generator.random(honest.shape) < expit(honest)).astype(np.int8)
    marks[::3, 0] = -1
    factor, shifts = best_correction(2 * (honest + np.array([1, 3]))[None], marks)
    assert [factor, *shifts] == pytest.approx([0.5, -1, -3], abs=0.1)


def test_the_command_learns_the_findings(tmp_path, no_report):
    table, present = write_findings(tmp_path / "data", 300)
    flags = ("--net", "small", "--size", 16, "--noise-from", "dense1", "--samples", 8)
    more = ("--task", "multilabel", "--epochs", 6, "--batch-size", 16)
    assert demur("train", table, "--out", tmp_path / "m", *flags, *more) is None
    model = package.load(tmp_path / "m")
    answers = [model.predict(table.with_name(f"0-{number}.png")).labels for number in range(60)]
    assert np.mean([[name in each for name in COLOURS] for each in answers] == present[:60]) > 0.95
    card = (tmp_path / "m" / "MODEL_CARD.md").read_text()
    assert "--task multilabel" in card
    assert "mean average precision" in card
