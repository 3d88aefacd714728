"""`demur import --data` ends as training does."""

import json

import numpy as np
import pytest

import demur
from demur.models.loading import with_noise_rate
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.graphs.laplace import Curvature
from demur_training.tasks.classification import importing as classifier
from demur_training.tasks.reading import open_source
from tests.support import data, exported
from tests.support.exported import write_onnx

RED = np.random.default_rng(0).normal((200, 60, 60), 8, (8, 8, 3)).astype(np.uint8)
QUICK = ("--sweep-images", 0, "--no-images")
CLASSES = ("--classes", "red,green,blue")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return data.write_colours(tmp_path_factory.mktemp("colours"), 900, blur=35)


def import_with(tmp_path, folder, *flags, **form):
    file = write_onnx(tmp_path / "model.onnx", ending="Softmax", **form)
    assert data.demur("import", file, "--out", tmp_path / "out", "--data", folder, *flags) is None
    return demur.load(tmp_path / "out")


def test_two_commands_give_a_service_with_a_guarantee(tmp_path, colours, make_client):
    model = import_with(
        tmp_path,
        colours,
        *CLASSES,
        "--sweep-images",
        5,
        "--keep-examples",
        "--max-unfamiliar",
        "3%",
        batch=1,
        flatten_to=1,
    )
    assert model.bundle.manifest.method == "laplace"
    assert {"report.html", "MODEL_CARD.md"} <= {file.name for file in model.bundle.folder.iterdir()}
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["accuracy"] > 0.9
    client, image = make_client(model_store=tmp_path / "out"), colours / "red" / "0-0.png"
    reply = client.post("/v1/predict", content=image.read_bytes()).json()
    assert reply["referral"]["guarantee"]["targets"][0]["max"] in (0.02, 0.05)
    assert None not in reply["uncertainty"].values()
    assert reply["uncertainty"] == pytest.approx(dict(model.predict(image).uncertainty))
    stripes = np.tile(np.uint8([0, 255]), 96).reshape(8, 8, 3)
    assert "unfamiliar" in model.predict(stripes, policy="risk-5").referral.reasons
    check = model.familiarity
    assert check.share == 0.03
    assert 0.02 < np.mean(check.ordinary > model.bundle.policies["risk-5"].unfamiliar_above) <= 0.03
    direction = model.familiarity.directions(model.source.begin(RED[None]).features)[0]
    assert model.examples.labels[model.examples.nearest(direction, 3)].tolist() == [0, 0, 0]


@pytest.mark.usefixtures("no_report")
def test_the_served_draws_have_the_posteriors_covariance(tmp_path, colours, monkeypatch):
    monkeypatch.setattr(classifier, "fit_prior", lambda *_: 0.5)
    model = import_with(tmp_path, colours, *CLASSES, *QUICK)
    dataset = load_dataset(open_source(colours), model.bundle.manifest.preprocessing)
    used = History.of(model.bundle).splits_of(dataset)
    assert np.bincount(used).tolist() == [150, 135, 615]
    inputs = exported.hidden(dataset.pixels[used == Split.TRAINING])
    curvature = Curvature.measure(inputs, inputs @ exported.WEIGHTS + exported.BIAS)
    scaled = curvature.output_axes * curvature.deviations(exported.hidden(RED[None]), 0.5)

    logits = model.source.begin(RED[None]).draw(np.arange(1), 0, 20_000)[0]
    # Adding one number to every logit changes nothing, so that direction is left out.
    centred = np.eye(3) - 1 / 3
    expected = centred @ scaled @ scaled.T @ centred
    assert np.cov((logits @ centred).T) == pytest.approx(expected, abs=0.05 * expected.max())


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("draws", ["sgld", "none"])
def test_stored_draws(tmp_path, colours, draws):
    model = import_with(tmp_path, colours, *CLASSES, *QUICK, "--draws", draws, "--samples", 20)
    result = model.predict(RED, policy="risk-5")
    assert (result.prediction.label, result.referral.refer) == ("red", False)
    assert "risk-2-fast" not in model.bundle.policies
    if draws == "none":
        assert result.uncertainty.mutual_information is None
        assert result.referral.thresholds["mutual_information"] is None
    else:
        assert (result.samples, result.uncertainty.mutual_information > 0) == (20, True)
        with pytest.raises(demur.OptionError, match="from 2 to 20,"):
            model.predict(RED, samples=21)
    plain = with_noise_rate(model, 0).source.begin(RED[None]).draw(np.arange(1), 0, 1)[0]
    assert plain == pytest.approx(exported.hidden(RED[None]) @ exported.WEIGHTS + exported.BIAS)


@pytest.mark.usefixtures("no_report")
def test_a_wrong_order_of_classes_is_named_with_the_right_one(tmp_path, colours, capsys):
    # On these images, swapping red and blue mends the order too.
    import_with(tmp_path, colours, *QUICK, "--draws", "none", "--rgb")
    said = capsys.readouterr().err
    assert "alphabetical order: blue, green, red" in said
    assert "The likely cause is the preprocessing" in said
    assert "--classes red,green,blue would give" in said


@pytest.mark.usefixtures("no_report")
def test_a_training_split_only_fits_and_never_certifies(tmp_path):
    for seed, name in enumerate(("train", "test")):
        data.write_colours(tmp_path / "data" / name, 90, seed)
    model = import_with(tmp_path, tmp_path / "data", *CLASSES, *QUICK)
    dataset = load_dataset(open_source(tmp_path / "data"), model.bundle.manifest.preprocessing)
    used = History.of(model.bundle).splits_of(dataset)
    assert ((used == Split.TRAINING) == (dataset.given_splits == Split.TRAINING)).all()
    assert set(used) == {Split.TRAINING, Split.VALIDATION, Split.CALIBRATION}
