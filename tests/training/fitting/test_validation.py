"""The one measure that chooses among epochs and networks."""

import pytest
import torch

from demur_training.tasks.classification.fitting import ClassFitting
from demur_training.tasks.multilabel.fitting import FindingFitting
from demur_training.tasks.regression.fitting import NumberFitting
from demur_training.tasks.segmentation.fitting import MaskFitting

# Of 100 images, the first ten are answered wrongly.
WRONG = torch.arange(100) < 10
ONES = torch.ones(100, dtype=torch.long)


def draws_of(outputs):
    return outputs.expand(3, *outputs.shape)


def classes(sureness):
    logits = torch.stack([torch.zeros(100), torch.where(WRONG, -sureness, sureness)], 1)
    return ClassFitting(("a", "b")).validate([(draws_of(logits), ONES)])


def findings(sureness):
    marks = torch.arange(100)[:, None] % 2
    logits = torch.where(WRONG, -sureness, sureness)[:, None] * (2 * marks - 1)
    return FindingFitting(("a",)).validate([(draws_of(logits), marks)])


def numbers(sureness):
    outputs = torch.stack([1 + 100.0 * WRONG, -sureness], 1)
    return NumberFitting(()).validate([(draws_of(outputs), ONES)], 1)


def masks(sureness):
    truth = torch.eye(2, dtype=torch.uint8)[None]
    signs = torch.stack([1 - truth, truth], 1)
    draws = [(draws_of(signs * each), truth) for each in torch.where(WRONG, -sureness, sureness)]
    return MaskFitting(("background", "a")).validate(draws, 0.8)


@pytest.mark.parametrize("task", [classes, findings, numbers, masks])
def test_the_same_errors_cost_less_if_they_are_the_doubtful_answers(task):
    aware, unaware = (task(torch.where(doubtful, 3.0, 6.0)) for doubtful in (WRONG, ~WRONG))
    assert "10.0% wrong" in aware.words
    assert "10.0% wrong" in unaware.words
    assert aware.loss == pytest.approx(0.1, abs=0.01)
    # The area of a triangle and a rectangle, since the errors come first.
    assert unaware.loss == pytest.approx((2 * (0.1**2 / 2 + 0.1 * 0.9)) ** 0.5, abs=0.03)


def test_images_that_cannot_be_known_do_not_choose_the_epoch():
    def epoch(error_if_unknowable, error_if_easy):
        outputs = torch.stack([torch.where(WRONG, error_if_unknowable, error_if_easy), WRONG], 1)
        return NumberFitting(()).validate([(draws_of(outputs), torch.zeros(100))], 1)

    first, last = epoch(7.0, 1.2), epoch(9.0, 0.2)
    assert first.error < last.error
    assert last.loss < first.loss / 4


def test_networks_without_an_error_are_still_ranked():
    def validated(margin):
        logits = torch.tensor([[0, margin]]).expand(100, 2)
        return ClassFitting(("a", "b")).validate([(draws_of(logits), ONES)]).loss

    assert validated(3.0) < validated(1.0) < validated(0.1)
