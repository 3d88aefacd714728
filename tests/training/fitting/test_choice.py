"""What `demur train` chooses by itself, says, and records."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import demur as package
from demur_training.data import Split
from demur_training.make.training import choice
from demur_training.make.training.checkpoints import CHECKPOINT
from demur_training.make.training.choice import TrialResult, make_plan
from demur_training.options import TrainOptions
from demur_training.tasks.fitting import Validation
from tests.support.data import demur

SIDE = 72


@pytest.fixture(scope="module")
def skies(tmp_path_factory):
    """Bright above or bright below: a mirror keeps the label, upending and turning do not."""
    folder, generator = tmp_path_factory.mktemp("skies"), np.random.default_rng(0)
    for index in range(520):
        name = ("above", "below")[index % 2]
        blocks = generator.integers(0, 120, (8, 8))
        blocks[slice(4) if name == "above" else slice(4, 8)] += 130
        (folder / name).mkdir(exist_ok=True)
        picture = Image.fromarray(blocks.astype(np.uint8)).resize((SIDE, SIDE), Image.NEAREST)
        picture.save(folder / name / f"{index}.png")
    return folder


def test_without_a_network_connection_it_trains_from_scratch_and_says_so(skies, tmp_path, capsys):
    options = TrainOptions(str(skies), tmp_path, size=32, epochs=4, batch_size=16)
    plan = make_plan(options)
    plan.describe()
    said = capsys.readouterr().err
    assert "Doing without resnet. resnet's weights" in said
    assert "Chose compact, from scratch, at 32 pixels, since no pretrained network" in said
    assert "Expected time:" in said
    assert f"32 by 32, reduced from about {SIDE}" in said
    assert plan.augmentations == ("flip", "shift", "noise")


def test_the_recorded_flags_repeat_the_plan(skies, tmp_path, monkeypatch):
    options = TrainOptions(str(skies), tmp_path / "a", "compact", 60, augment="turn")
    first = make_plan(options)
    assert first.images.preprocessing.width == first.images.dataset.pixels.shape[1] == SIDE

    plans = []
    monkeypatch.chdir(skies.parent)
    monkeypatch.setattr(
        "demur_training.make.training.train.train", lambda given: plans.append(make_plan(given))
    )
    monkeypatch.setattr("demur_training.make.retraining.origin.remember_training", lambda _: None)
    monkeypatch.setattr("demur.cli.train.print_result", lambda *_, **__: None)
    assert demur(*shlex.split(first.command)[1:], "--out", tmp_path / "b") is None
    (again,) = plans
    assert (again.settings, again.data_hash) == (first.settings, first.data_hash)


def test_every_size_and_subset_has_the_same_test_images(skies, tmp_path):
    plans = [
        make_plan(TrainOptions(str(skies), tmp_path, "compact", epochs=1, **options))
        for options in ({}, {"size": 100, "training_images": 40})
    ]
    assert np.array_equal(plans[0].images.splits, plans[1].images.splits)
    assert len(plans[1].rows(Split.TRAINING)) == 40


def test_a_resumed_run_keeps_its_choices(skies, tmp_path):
    run = {"net": "compact", "size": 40, "epochs": 3, "augment": "turn", "training-images": 90}
    (tmp_path / CHECKPOINT).parent.mkdir()
    torch.save({"run": run}, tmp_path / CHECKPOINT)
    assert run.items() <= make_plan(TrainOptions(str(skies), tmp_path)).settings.items()


@pytest.mark.parametrize(("frozen", "winner"), [(0.95, "resnet18"), (0.8, choice.FROZEN_BACKBONE)])
def test_a_frozen_backbone_must_win_its_trial_clearly(skies, tmp_path, monkeypatch, frozen, winner):
    cheap = choice.Costs(*[1e-4] * 6)
    monkeypatch.setattr(choice, "measure_costs", lambda *_: cheap)
    monkeypatch.setattr(
        choice,
        "run_trial",
        lambda plan, *_: TrialResult(Validation(frozen if plan.options.freeze else 1, ""), None),
    )
    plan = make_plan(TrainOptions(str(skies), tmp_path))
    assert plan.net == winner
    assert plan.images.preprocessing.width == (SIDE if winner == "resnet18" else 224)
    assert plan.images.preprocessing.scaling is None


@pytest.mark.parametrize(
    ("frozen_errors", "frozen_seconds", "then"),
    [
        (slice(10, 20), 1e-4, choice.FROZEN_BACKBONE),
        (slice(10), 1e-4, None),
        (slice(10, 20), 0.75, None),
    ],
    ids=["other errors", "the same errors", "no time for both"],
)
def test_a_cascade_must_pay_and_fit(
    skies, tmp_path, monkeypatch, frozen_errors, frozen_seconds, then
):
    def costs(plan, *_):
        if plan.options.freeze:
            return choice.Costs(0, 0, 0, *[frozen_seconds] * 3)
        return choice.Costs(0, 0.1, 0, 0, 0, 1e-4)

    def trial(plan, *_):
        logits, labels = torch.tensor([4.0, 0]).repeat(1, 100, 1), torch.zeros(100, dtype=int)
        logits[0, frozen_errors if plan.options.freeze else slice(10)] = torch.tensor([0.0, 1])
        return TrialResult(plan.images.fitting.validate([(logits, labels)]), None, (logits, labels))

    monkeypatch.setattr(choice, "measure_costs", costs)
    monkeypatch.setattr(choice, "run_trial", trial)
    plan = make_plan(TrainOptions(str(skies), tmp_path))
    assert (plan.net, plan.options.then) == ("resnet18", then)
    assert ("--then" in plan.command) == bool(then)


def test_it_trains_both_models_of_a_cascade(skies, tmp_path, no_report):
    nets = ("--net", "small", "--size", 16, "--then", "small", "--training-images", 60)
    quick = ("--epochs", 4, "--batch-size", 10, "--samples", 8, "--augment", "none", "--no-images")
    assert demur("train", skies, "--out", tmp_path / "m", *nets, *quick) is None
    model = package.load(tmp_path / "m")
    assert model.bundle.second.manifest.preprocessing.width > 16
    assert model.predict(skies / "below" / "1.png").label == "below"
