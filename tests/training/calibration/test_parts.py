"""`--tag-column`: each site is certified by itself, and all at one joint confidence."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import demur as package
from demur.bundles import Bundle
from demur.core.policy import PartRule
from demur_training.calibration.parts import parts_to_try, with_parts
from demur_training.calibration.requests import Request, risk_request
from demur_training.calibration.rules import fit_policy
from demur_training.data import DataRequest
from demur_training.tasks.reading import find_source
from tests.support.data import demur, write_colours
from tests.support.review import answer, ok, review_of, send
from tests.support.score_tables import write_scores
from tests.support.simulated import Screened, asking, certified_sites
from tests.support.tasks import mask_bundle, number_bundle, square, square_mask
from tests.support.toy import UNSURE, picture, toy_bundle, toy_policy

SIZES = {"good": 1_500, "bad": 1_500, "tiny": 20}
RISK = ("--rule", "risk", "--max-error", "5%")
pytestmark = pytest.mark.usefixtures("no_report")


def table(path, errors, seed=0, column="site", **columns):
    """`errors` has the error rate of each site of `SIZES`."""
    sizes = list(SIZES.values())
    columns = {column: np.repeat(list(SIZES), sizes), **columns}
    return write_scores(path, np.random.default_rng(seed), np.repeat(errors, sizes), **columns)


@pytest.fixture
def by_site(tmp_path):
    scores, out = table(tmp_path / "scores.csv", [0, 0.3, 0]), tmp_path / "m"
    assert demur("import", scores, "--tag-column", "site", "--out", out) is None
    return out


def test_sites_just_over_the_limit_are_rarely_certified_unless_the_risk_is_not_shared(monkeypatch):
    def share_of_runs_that_certify_any(runs):
        return np.mean([bool(certified_sites(seed, [0.201] * 6, 400, 0.2)) for seed in range(runs)])

    assert share_of_runs_that_certify_any(200) <= 0.05
    monkeypatch.setattr(Request, "spending", lambda request, share: request)
    assert share_of_runs_that_certify_any(100) > 0.1


def test_parts_that_could_never_pass_take_no_share_of_the_risk():
    guarantee = risk_request(0.02).guarantee
    assert parts_to_try({"a": 160, "b": 20, "c": 20}, guarantee) == ["a"]
    # Alone, 160 flawless images pass. With half of the risk they would not.
    assert parts_to_try({"a": 1_000, "b": 160}, guarantee) == ["a"]
    assert parts_to_try({"a": 1_000, "b": 200}, guarantee) == ["a", "b"]
    assert parts_to_try({"a": 100}, guarantee) == []


def test_a_good_site_is_certified_beside_a_bad_one(capsys, by_site):
    name, policy = Bundle.open(by_site).policy(None)
    assert (name, policy.tags, list(policy.parts)) == ("risk-2", ("site",), ["site:good"])
    assert (policy.guarantee.confidence, policy.alternatives) == (0.95, ())
    assert not Bundle.open(by_site).policies["budget-10"].tags
    said = " ".join("".join(capsys.readouterr()).split())
    assert "site:good: Threshold" in said
    assert "These start held: site:bad (" in said
    assert "images, which did not certify it); site:tiny (" in said
    assert "images, too few to try)." in said
    card = (by_site / "MODEL_CARD.md").read_text().splitlines()
    (bad,) = [line for line in card if line.startswith("| `risk-2` | site:bad |")]
    assert bad.endswith("| 0.00% | n/a | Starts held |")


def test_a_part_that_later_images_break_is_withdrawn_alone(tmp_path, monkeypatch):
    out, scores = tmp_path / "m", table(tmp_path / "scores.csv", [0, 0, 0.5])
    assert demur("import", scores, "--tag-column", "site", "--out", out) is None
    assert list(Bundle.open(out).policy(None)[1].parts) == ["site:bad", "site:good"]
    demur("evaluate", out, table(tmp_path / "later.csv", [0, 0.3, 0], seed=1), "--out", out)
    assert list(Bundle.open(out).policy(None)[1].parts) == ["site:good"]
    outcome = json.loads((out / "metrics.json").read_text())["policies"]["risk-2"]
    statuses = {promise["part"]: promise["status"] for promise in outcome["promises"]}
    assert statuses == {"site:bad": "broken", "site:good": "kept"}
    report = (out / "report.html").read_text()
    assert "Broken; starts held" in report
    assert "these start held: risk-1 for site:bad; risk-2 for site:bad" in report
    with (out / "predictions.csv").open() as file:
        accepted = {row["tag:site"] for row in csv.DictReader(file) if row["refer"] == "FALSE"}
    assert accepted == {"good"}


def test_calibrating_again_keeps_the_tags_unless_told_otherwise(by_site, tmp_path):
    def calibrated(scores, *flags):
        assert demur("calibrate", by_site, scores, *RISK, *flags) is None
        return Bundle.open(by_site).policies["risk-5"]

    mended = table(tmp_path / "mended.csv", [0, 0, 0.5], seed=1)
    assert list(calibrated(mended).parts) == ["site:bad", "site:good"]
    without_sites = table(tmp_path / "other.csv", [0, 0, 0.5], seed=2, column="place")
    assert not calibrated(without_sites).covers("site:good")
    assert calibrated(without_sites, "--tag-column", "none").covers("site:good")
    refusal = demur("calibrate", by_site, mended, *RISK, "--tag-column", "sight")
    assert "no image has a value for 'sight'" in refusal


def test_a_value_for_each_image_is_too_many(tmp_path):
    scores = table(tmp_path / "scores.csv", [0, 0, 0.5], serial=np.arange(sum(SIZES.values())))
    refusal = demur("import", scores, "--tag-column", "serial", "--out", tmp_path / "m")
    assert "3,020 combinations of tags, and a model takes at most 100" in refusal


@pytest.mark.parametrize("column", ["site_id", "lot", "category", "place"])
def test_a_tags_column_has_no_other_role(tmp_path, column):
    files = sorted(write_colours(tmp_path, 6).glob("*/*"))
    sites = ["NA", "", " north  wing"] * 2
    rows = [f"{file.relative_to(tmp_path)},{site}" for file, site in zip(files, sites, strict=True)]
    (tmp_path / "sites.csv").write_text("\n".join([f"path,{column}", *rows]))
    source = find_source(DataRequest((str(tmp_path),), tag_column=(column,)))
    assert (source.classes, set(source.groups)) == (("blue", "green", "red"), {""})
    assert list(source.parts) == [f"{column}:NA", "", f"{column}:north wing"] * 2


def test_an_export_is_read_back_with_its_tags(make_client, tmp_path):
    database, out = f"sqlite:///{tmp_path / 'cases.sqlite3'}", tmp_path / "out"
    client = make_client(database=database, audit_rate=1)
    for site, label in (("a", "red"), ("b", "blue"), ("c", "unusable")):
        ok(answer(client, send(client, UNSURE, tag=[f"site:{site}", "model:x"]), label))
    review_of(client).writer.traffic.flush()
    assert demur("cases", "export", "--out", out, "--database", database) is None
    source = find_source(DataRequest((str(out),), tag_column=("site", "model")))
    assert list(source.parts) == [f"model:x\nsite:{site}" for site in "abc"]
    assert list(source.unknown) == [2]


def test_each_site_gets_its_own_screening_band():
    generator, world = np.random.default_rng(0), Screened()

    def sample(count):
        sites = np.array(["site:a", "site:b"], dtype=object).repeat(count)
        return replace(world.sample(generator, 2 * count), parts=sites)

    guide, seen, request = sample(200), sample(800), asking(false_negative=0.05)
    request = replace(request, tags=("site",))
    policy = with_parts(fit_policy(request, guide, seen), request, guide, seen)
    bands = [policy.for_part(site).screening for site in ("site:a", "site:b")]
    assert bands[0] != bands[1]
    cuts = np.repeat([band.rule_in for band in bands], 800)
    assert np.array_equal(seen.decide(policy).predicted, seen.summary.mean[:, 1] > cuts)


def test_numbers_are_certified_by_tag(tmp_path):
    bundle, generator = number_bundle(tmp_path / "m"), np.random.default_rng(0)
    model, rows = package.load(bundle.folder), ["path,value,site"]
    for number in range(160):
        image, site = picture((number, 0, 0), size=(8, 8)), generator.choice(["right", "off"])
        (tmp_path / f"{number}.png").write_bytes(image)
        rows.append(f"{number}.png,{model.predict(image).answer + 100 * (site == 'off')},{site}")
    (tmp_path / "values.csv").write_text("\n".join(rows))
    flags = ("--rule", "risk", "--max-error", "30%", "--tag-column", "site", "--default")
    assert demur("calibrate", bundle.folder, tmp_path / "values.csv", *flags) is None
    model, image = package.load(bundle.folder), picture((1, 0, 0))
    assert list(model.bundle.policy(None)[1].parts) == ["site:right"]
    assert model.predict(image, tags={"site": "off"}).referral.reasons[0] == "held"


@pytest.mark.parametrize("task", ["classes", "masks"])
def test_images_are_evaluated_under_the_rule_of_their_part(tmp_path, task):
    is_masks = task == "masks"
    score = "expected_loss" if is_masks else "predictive_entropy"
    parts = {"site:a": PartRule(thresholds={score: 9})}
    policies = {"p": toy_policy(score=score, thresholds={score: 0}, tags=("site",), parts=parts)}
    bundle = (mask_bundle if is_masks else toy_bundle)(tmp_path / "m", policies=policies)
    rows = [f"path,{'mask' if is_masks else 'label'},site"]
    for number, site in enumerate("aababa"):
        image = square(200 + number) if is_masks else picture((250, 10 * number, 0))
        (tmp_path / f"{number}.png").write_bytes(image)
        Image.fromarray(square_mask()).save(tmp_path / f"{number}_mask.png")
        rows.append(f"{number}.png,{f'{number}_mask.png' if is_masks else 'red'},{site}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    out = tmp_path / "report"
    assert demur("evaluate", bundle.folder, tmp_path / "t.csv", "--out", out) is None
    found = json.loads((out / "metrics.json").read_text())["policies"]["p"]["parts"]
    figures = {tags: (part["images"], part["accepted"]) for tags, part in found.items()}
    assert figures == {"site:a": (4, 1), "site:b": (2, 0)}
    assert "Starts held" in (out / "report.html").read_text()
