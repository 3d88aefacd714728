import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import demur
from demur.bundles.bundle import Bundle
from demur_training import add_dropout, export
from tests.support import data

CLASSES = ["red", "green", "blue"]
IMAGE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


class Branching(nn.Module):
    """Batch norm, every kind of dropout, and branches that go round the noise."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Dropout2d(0.3), nn.Conv2d(8, 8, 3, padding=1))
        self.drop, self.never = nn.Dropout(0.1, inplace=True), nn.Dropout(0)
        self.out = nn.Linear(8 * 64 + 3, 3)

    def forward(self, images):
        count = images.size(0)
        stem = self.never(self.stem(images))
        mixed = functional.dropout(stem + self.block(stem), 0.2, self.training).view(count, -1)
        return self.out(self.drop(torch.cat([mixed, images.mean((2, 3))], 1)))


def plain(*ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), *ending)


def test_a_branching_network_samples_as_torch_itself_does(tmp_path):
    torch.manual_seed(0)
    network = Branching()
    network(torch.randn(16, 3, 8, 8) * 2 + 1)
    out = export(network, tmp_path / "own", classes=CLASSES, size=8, mean=0.5, std=[0.2, 0.3, 0.4])
    assert network.training
    assert [(site.shape, site.rate) for site in Bundle.open(out).manifest.noise] == [
        ((8, 1, 1), 0.3),
        ((8, 8, 8), 0.2),
        ((515,), 0.1),
    ]
    convolutions = [
        sum(node.op_type == "Conv" for node in onnx.load(out / name).graph.node)
        for name in ("trunk.onnx", "head.onnx")
    ]
    assert convolutions == [1, 1]

    # The oracle is torch's own random dropout, which shares no code with export.
    network.stem.eval()
    scaled = (torch.from_numpy(IMAGE) / 255 - 0.5) / torch.tensor([0.2, 0.3, 0.4])
    with torch.no_grad():
        expected = network(scaled.permute(2, 0, 1).repeat(5000, 1, 1, 1)).softmax(1).numpy()
    result = demur.load(out).predict(IMAGE, samples=1000, include_draws=True)
    draws = np.array(result.draws.values)
    assert draws.mean(0) == pytest.approx(expected.mean(0), abs=0.01)
    assert draws.std(0) == pytest.approx(expected.std(0), rel=0.1)
    assert result.referral.reasons == ("uncertified",)


def test_a_final_softmax_is_not_applied_twice(tmp_path):
    answers = []
    for name, ending in {"logits": nn.Identity(), "softmax": nn.Softmax(1)}.items():
        network = plain(nn.Dropout(), nn.Identity(), ending)
        network[4] = nn.Linear(16, 3)
        out = export(network, tmp_path / name, classes=CLASSES, size=8)
        answers.append(demur.load(out).predict(IMAGE).probabilities)
    assert answers[0] == pytest.approx(answers[1], abs=1e-5)


def test_from_no_dropout_to_a_calibrated_model(tmp_path):
    network = plain(nn.Linear(16, 3))
    with pytest.raises(demur.ExportError, match="add_dropout"):
        export(network, tmp_path / "own", classes=CLASSES, size=8)
    assert list(tmp_path.iterdir()) == []

    saved, batch = network.state_dict(), torch.rand(4, 3, 8, 8)
    before = network(batch)
    add_dropout(add_dropout(network, 0.1), 0.4).load_state_dict(saved)
    assert not torch.equal(network(batch), network(batch))
    assert torch.equal(network.eval()(batch), before)

    seen = data.write_colours(tmp_path / "seen", 600)
    out = export(network, tmp_path / "own", classes=CLASSES, size=8, training_data=seen)
    assert [site.rate for site in Bundle.open(out).manifest.noise] == [0.4]
    rule = ("--rule", "budget", "--max-referred", "20%", "--default")
    assert "fewer than two are left" in data.demur("calibrate", out, seen, *rule)
    assert data.demur("calibrate", out, data.write_colours(tmp_path / "new", 150, 1), *rule) is None
    referral = demur.load(out).predict(IMAGE).referral
    assert (referral.policy, referral.reasons[0]) == ("budget-20", "unfamiliar")


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.AlphaDropout(0.1), "Alpha dropout"),
        (Applying(lambda x: x + torch.randn_like(x)), "draws random numbers"),
        (Applying(lambda x: x - x.mean(0) / 2), "differs from torch"),
        (Applying(lambda x: functional.dropout(x.T, 0.5).T), "first axis is not the batch"),
        (Applying(lambda x: x[:, :2]), "each of the 3 classes"),
        (Applying(lambda x: (x, x)), "not one tensor"),
        (nn.Linear(5, 3), "check size and colour"),
    ],
)
def test_a_network_that_cannot_be_served_gets_the_cause(tmp_path, layer, cause):
    network = plain(nn.Dropout(), nn.Linear(16, 3), layer)
    with pytest.raises(demur.ExportError, match=cause):
        export(network, tmp_path / "own", classes=CLASSES, size=8)
    assert not (tmp_path / "own").exists()


def test_a_file_name_or_a_repeated_class_gets_the_cause(tmp_path):
    with pytest.raises(demur.OptionError, match="demur import"):
        export("plain.onnx", tmp_path / "own", classes=CLASSES, size=8)
    with pytest.raises(demur.OptionError, match="'cat' is repeated"):
        export(plain(nn.Linear(16, 3)), tmp_path / "own", classes=["cat", "dog", "cat"], size=8)
