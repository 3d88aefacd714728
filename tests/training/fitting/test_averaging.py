import pytest
import torch
from torch import nn

from demur_training.make.training.checkpoints import CHECKPOINT, EarlierRun, read_checkpoint
from demur_training.make.training.fit import average_if_better
from demur_training.tasks.classification.fitting import ClassFitting
from demur_training.tasks.fitting import Validation
from tests.support.data import demur


@pytest.mark.parametrize(("ideal", "kept"), [(2.5, 3), (3.9, 4), (3.5, 4)])
def test_the_mean_is_kept_only_if_it_validates_better(ideal, kept):
    network = nn.BatchNorm1d(1)
    first = {name: torch.full_like(tensor, 2) for name, tensor in network.state_dict().items()}
    network.load_state_dict({name: 2 * tensor for name, tensor in first.items()})
    average_if_better(network, first, lambda: Validation(abs(network.weight.item() - ideal), ""))
    assert network.weight.item() == network.running_var.item() == kept
    assert network.num_batches_tracked.item() == 4


@pytest.mark.usefixtures("no_report")
def test_a_continued_run_hands_down_the_mean(trained, digits, tmp_path, monkeypatch, capsys):
    # The epoch's score, then that of its weights again, then that of the mean.
    risks = iter([0.2, 0.2, 0.1])
    monkeypatch.setattr(ClassFitting, "validate", lambda *_: Validation(next(risks), ""))
    out, options = tmp_path / "out", ("--epochs", 1, "--sweep-images", 0, "--samples", 5)
    options += ("--training-images", 256)
    assert demur("train", digits, "--out", out, "--from", trained, *options) is None
    assert "Averaged with the earlier run" in capsys.readouterr().err
    first, last = (
        read_checkpoint(f / CHECKPOINT)["best"]["conv7.0.weight"] for f in (trained, out)
    )
    assert not torch.allclose(first, last)
    torch.testing.assert_close(EarlierRun.open(out).weights["conv7.0.weight"], (first + last) / 2)
