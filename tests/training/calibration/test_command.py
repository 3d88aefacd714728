import csv

import pytest

from demur.bundles.bundle import Bundle
from tests.support.data import demur, write_colours

RISK = ("--rule", "risk", "--max-error", "5%")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), 900)


def write_labels(path, colours, **columns):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", *columns])
        for index, image in enumerate(sorted(colours.glob("*/*.png"))):
            writer.writerow([image, image.parent.name, *(cell(index) for cell in columns.values())])
    return path


def test_a_policy_is_added_and_a_request_can_pick_it(store, colours, make_client, capsys):
    options = ("--max-missed", "red=0.05", "--always-refer", "blue", "--score", "auto")
    assert demur("calibrate", store / "colours", colours, *RISK, *options, "--name", "lab") is None
    assert "at most 5% of true 'red' images" in capsys.readouterr().out
    bundle = Bundle.open(store / "colours")
    assert (list(bundle.policies), bundle.default_policy) == (["risk-2", "mean", "lab"], "risk-2")
    assert bundle.policies["lab"].evidence.images == 900 - 150

    image = min((colours / "blue").iterdir()).read_bytes()
    referral = make_client().post("/v1/predict?policy=lab", content=image).json()["referral"]
    assert "class_always_referred" in referral["reasons"]
    assert [target["kind"] for target in referral["guarantee"]["targets"]] == ["error", "missed"]
    assert "calibrated on all" in demur(
        "evaluate", store / "colours", colours, "--out", store / "r"
    )


def test_out_leaves_the_original_alone(store, colours, tmp_path):
    before = {file: file.read_bytes() for file in (store / "colours").iterdir()}
    assert (
        demur(
            "calibrate", store / "colours", colours, *RISK, "--default", "--out", tmp_path / "copy"
        )
        is None
    )
    assert Bundle.open(tmp_path / "copy").default_policy == "risk-5"
    assert {file: file.read_bytes() for file in (store / "colours").iterdir()} == before
    assert "with --out" in demur("calibrate", "cifar10", colours, *RISK)


def test_one_image_a_group_is_counted(store, colours, tmp_path, capsys):
    labels = write_labels(tmp_path / "l.csv", colours, patient=lambda index: index % 50)
    assert demur("calibrate", store / "colours", labels, *RISK) is None
    assert "one image from each group" in capsys.readouterr().err
    policy = Bundle.open(store / "colours").policies["risk-5"]
    assert (policy.evidence.images, policy.evidence.unit, policy.certified) == (40, "group", False)


def test_copies_that_are_known_by_their_names_are_no_groups(store, tmp_path):
    data = write_colours(tmp_path / "data", 60)
    for number, file in enumerate(sorted(data.glob("*/*"))):
        file.rename(file.with_name(f"{number // 2}_png.rf.{number:032x}.png"))
    assert demur("calibrate", store / "colours", data, "--rule", "mean") is None
    evidence = Bundle.open(store / "colours").policies["mean"].evidence
    assert (evidence.images, evidence.unit) == (30, "image")


def test_reviewed_cases_give_no_guarantee_but_a_random_sample_does(store, colours, tmp_path):
    reviewed = write_labels(tmp_path / "a.csv", colours, sampling=lambda _: "reviewed")
    assert "--random-sample" in demur("calibrate", store / "colours", reviewed, *RISK)
    random = write_labels(tmp_path / "b.csv", colours, sampling=lambda _: "random")
    assert demur("calibrate", store / "colours", random, *RISK) is None


def test_reviewed_cases_are_left_out_and_the_others_certify(store, colours, tmp_path):
    columns = {
        "sampling": lambda index: "" if index % 9 else "reviewed",
        "split": lambda index: "" if index % 18 else "train",
    }
    labels = write_labels(tmp_path / "l.csv", colours, **columns)
    assert demur("calibrate", store / "colours", labels, *RISK) is None
    policy = Bundle.open(store / "colours").policies["risk-5"]
    assert (policy.certified, policy.evidence.images) == (True, 800 - 150)


def test_a_split_named_as_training_never_certifies(store, colours, tmp_path):
    def calibrate(*splits):
        labels = write_labels(tmp_path / "l.csv", colours, split=lambda i: splits[i % len(splits)])
        return demur("calibrate", store / "colours", labels, *RISK)

    assert "fewer than two are left" in calibrate("train", "test")
    assert calibrate("train", "val", "test") is None
    assert Bundle.open(store / "colours").policies["risk-5"].evidence.images == 300 - 60


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--rule", "risk"), "goes with --max-error"),
        (("--rule", "mean", "--max-referred", "0.1"), "goes with --max-referred"),
        ((*RISK, "--max-referred", "10%"), "cannot limit both the errors and the referrals"),
        (("--rule", "risk", "--max-error", "2"), "such as 0.02 or 2%"),
        (("--rule", "risk", "--max-missed", "0.1"), "CLASS=RATE"),
        (("--rule", "risk", "--max-missed", "pink=0.1"), "no class 'pink'"),
        (("--rule", "risk", "--min-sensitivity", "0.9"), "--min-sensitivity takes CLASS=RATE"),
        ((*RISK, "--min-sensitivity", "red=.9", "--min-specificity", "blue=.9"), "same class"),
        ((*RISK, "--min-sensitivity", "red=.9", "--fast"), "--fast does not go"),
        ((*RISK, "--min-sensitivity", "red=.9", "--always-refer", "red"), "always referred"),
        ((*RISK, "--prevalence", "pink=1%"), "no class 'pink'"),
        ((*RISK, "--prevalence", "red=.5", "--prevalence", "blue=.5"), "leaves no share"),
        (("--rule", "mean", "--prevalence", "red=1%"), "goes with the rules"),
        ((*RISK, "--score", "luck"), "Unknown score"),
        ((*RISK, "--name", "a b"), "--name takes"),
        ((*RISK, "--confidence", "0.05"), "below one half"),
        ((*RISK, "--unfamiliar"), "cannot tell unfamiliar"),
    ],
)
def test_a_bad_option_is_named(store, colours, options, cause):
    assert cause in demur("calibrate", store / "colours", colours, *options)
