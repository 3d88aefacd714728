import numpy as np
import pytest
from scipy.special import expit, logit

from demur import load
from demur.core.policy import Stopping
from demur.tasks import REPLIES, open_task
from demur.tasks.multilabel import PartlyKnown
from demur.tasks.task import summarise
from tests.support.tasks import FINDINGS, findings_bundle

LOGITS = np.random.default_rng(0).normal(0, 2, (30, 1, 3)) + np.random.default_rng(1).normal(
    0, 1, (30, 20, 3)
)


def task_with(cuts=(), classes=FINDINGS):
    return open_task("multilabel", classes, settings={"cuts": cuts})


def test_each_score_is_the_largest_of_a_two_class_model_for_each_finding():
    task, binary = task_with(), open_task("classification", ("no", "yes"))
    summary = summarise(task, task.to_draws(LOGITS))
    each = [
        summarise(binary, np.stack([1 - expit(z), expit(z)], axis=-1))
        for z in np.moveaxis(LOGITS, 2, 0)
    ]
    for name in binary.scores:
        assert summary.scores[name] == pytest.approx(np.max([s.scores[name] for s in each], axis=0))
    assert np.array_equal(task.marks_of(summary.predicted).T, [s.predicted for s in each])


def test_doubt_peaks_at_the_cut_and_the_probability_stays_as_it_is():
    task, chances = task_with([0.2], ["only"]), np.array([0.1, 0.199, 0.201, 0.5])
    summary = summarise(task, task.to_draws(logit(chances)[:, None, None]))
    assert summary.mean[:, 0] == pytest.approx(chances)
    assert summary.predicted.tolist() == [(), (), ("only",), ("only",)]
    assert summary.scores["least_confidence"] == pytest.approx([4 / 13, 0.5, 0.5, 0.2], abs=0.002)
    assert summary.scores["expected_loss"] == pytest.approx([0.1, 0.199, 0.799, 0.5])


def test_draws_may_come_in_parts_and_an_early_look_allows_for_every_finding():
    task = task_with([0.3, 0.5, 0.8])
    draws, totals = task.to_draws(LOGITS), task.totals(30)
    totals.add(np.arange(30), draws[:, :7])
    for images in (np.arange(0, 30, 2), np.arange(1, 30, 2)):
        totals.add(images, draws[images, 7:])
    whole = summarise(task, draws)
    for name, values in totals.summary().scores.items():
        assert values == pytest.approx(whole.scores[name])
    first, stopping = draws[:, :6], Stopping(after=(6,), standard_errors=6)
    look = task.early_look(stopping, "least_confidence", summarise(task, first), first)
    assert (look.bounds[:, 0] >= whole.scores["least_confidence"]).all()
    assert (look.bounds < 0.5).any()


def test_no_numbers_are_no_answer_and_not_an_empty_one():
    task = task_with()
    summary = summarise(task, task.to_draws(np.array([[[-9, -9, np.nan]] * 2, [[-999] * 3] * 2])))
    assert summary.predicted.tolist() == [None, ()]
    assert all(np.isnan(values[0]) and values[1] == 0 for values in summary.scores.values())
    assert task.is_wrong(summary.predicted, task.truths_of(np.zeros((2, 3)))).tolist() == [1, 0]


def test_an_unknown_finding_makes_every_answer_wrong():
    task, marks = task_with(), [[1, 0, 1], [1, -1, 0], [0, 0, 0]]
    truths = task.truths_of(marks)
    assert truths.tolist() == [("crack", "rust"), PartlyKnown(("rust",), ("moss",)), ()]
    assert task.marks_of(truths).tolist() == marks
    for guess in (0, 1):
        answers = task.truths_of([[1, 0, 1], [1, guess, 0], [0, 0, 0]])
        assert task.is_wrong(answers, truths).tolist() == [False, True, False]


def test_a_reply_and_the_cuts_that_are_part_of_its_version(tmp_path):
    image = np.full((8, 8, 3), (255, 0, 120), np.uint8)
    usual = load(findings_bundle(tmp_path / "a").folder).predict(image)
    eager = load(findings_bundle(tmp_path / "b", cuts=(0.5, 0.5, 0.01)).folder).predict(image)
    assert (usual.labels, usual.referral.refer) == (("rust",), True)
    assert (eager.labels, eager.referral.refer) == (("rust", "crack"), False)
    assert eager.probabilities == usual.probabilities
    assert eager.model.version != usual.model.version
    assert REPLIES.validate_json(eager.model_dump_json()) == eager
    with pytest.raises(ValueError, match="2 cuts for 3 findings"):
        task_with([0.5, 0.5])
