"""At a true error just over the limit, hardly any sample of the ledger certifies it."""

import random
from dataclasses import replace

import pytest

from demur.core.stats import p_value
from demur.monitor.ledger.fair_sample import Drawn, even_sample, kept_apart_sample, split_at_limits
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import Stream, register
from tests.support.audits import entry
from tests.support.both_databases import on_sqlite
from tests.support.review import review_of
from tests.support.toy import SURE

LIMIT, TRUE_ERROR, RISK = 0.02, 0.021, 0.05


def certifies(failures, trials):
    return bool(p_value(failures, trials, LIMIT) <= RISK)


def certifies_by(drawn):
    tested = [each for each in drawn if not each.is_scout]
    return certifies(sum(each.result != "right" for each in tested), len(tested))


def reviewed(chance, count, error, waits):
    """Cases in the order they came. `waits` says from a case's truth and age if it is open."""
    for at in range(count):
        wrong = chance.random() < error
        is_open = waits(wrong, count - at)
        result = None if is_open else "wrong" if wrong else "right"
        yield Drawn(str(at), None, at, chance.random(), is_open, result, chance.random() < 0.25)


@pytest.mark.parametrize("share_of_errors_waiting", [0.5, 1])
def test_errors_that_wait_longer_do_not_help(share_of_errors_waiting):
    chance, runs, certified, by_largest_answered_part = random.Random(0), 400, 0, 0

    def waits(wrong, age):
        return wrong and chance.random() < share_of_errors_waiting

    for _ in range(runs):
        cases = list(reviewed(chance, 800, TRUE_ERROR, waits))
        certified += certifies_by(split_at_limits(cases)[0])
        # The wrong way: every case has a say in the limits, and then certifies too.
        inside, _ = split_at_limits([replace(case, is_scout=True) for case in cases])
        by_largest_answered_part += certifies_by(replace(case, is_scout=False) for case in inside)
    assert certified <= RISK * runs < by_largest_answered_part


def test_a_backlog_in_either_order_costs_a_good_model_little():
    chance = random.Random(0)
    by_time = list(reviewed(chance, 3_000, 0.005, lambda wrong, age: age <= 1_000))
    by_number = [
        replace(case, is_open=True, result=None) if case.lottery > 2 / 3 else case
        for case in reviewed(chance, 3_000, 0.005, lambda wrong, age: False)
    ]
    for cases in (by_time, by_number):
        inside, _ = split_at_limits(cases)
        assert not any(case.is_open for case in inside)
        assert len(inside) > 0.97 * sum(not case.is_open for case in cases)
        assert certifies_by(inside)


@pytest.fixture
def post(client):
    """Enter a model's answers in a new transaction, yield it, and then undo it."""
    predictor = client.app.state.service.models.get("colours")
    stream = Stream.of(predictor.bundle, predictor.predict(SURE).referral)

    def run(entries, read):
        with review_of(client).database.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            register(connection, stream)
            posting = Posting()
            for each in entries:
                posting.add(stream, each, keep=each.sampled or each.referred)
            posting.write(connection)
            return read(connection, "colours", 0)

    return lambda entries, read: run([replace(e, stream_id=stream.id) for e in entries], read)


def answered(chance, wrong, rate, **fields):
    found = entry(chance.random(), rate, model="colours", at=1e9, **fields)
    if not found.sampled:
        return found
    verdict = {"state": "closed", "outcome": "label", "truth": "blue" if wrong else "red"}
    return replace(found, case_id=found.id, result="wrong" if wrong else "right", **verdict)


@on_sqlite
@pytest.mark.parametrize("read", [kept_apart_sample, even_sample])
def test_large_groups_are_no_likelier_to_be_drawn_than_small_ones(post, read):
    """Half of the groups have 2 images, and half have 12."""
    chance = random.Random(0)
    images = [
        answered(chance, False, 0.1, group_name=f"{size} {number}")
        for number in range(1_000)
        for size in (2, 12)
        for _ in range(size)
    ]
    sample = post(images, read)
    names = [drawn.group for drawn in sample.inside]
    assert len(set(names)) == len(names) == pytest.approx(2_000 * 0.19, rel=0.15)
    assert sum(name.startswith("2 ") for name in names) == pytest.approx(len(names) / 2, rel=0.15)
    with_any_audit = {image.group_name for image in images if image.sampled}
    assert sum(name.startswith("2 ") for name in with_any_audit) < 0.25 * len(with_any_audit)


@on_sqlite
def test_small_groups_count_even_if_none_of_them_was_drawn(post):
    chance = random.Random(0)
    slides = [answered(chance, False, 0.1, group_name=str(n // 50)) for n in range(5_000)]
    assert post(slides, even_sample).chance > 0.99
    single = entry(0.9, 0.1, model="colours", at=1e9, group_name="small")
    assert post([*slides, single], even_sample).chance == pytest.approx(0.1)
    assert post([*slides, replace(single, group_name=None)], even_sample).chance < 0.11


def test_a_case_that_was_deleted_counts_against_it_unless_it_was_right(post):
    chance = random.Random(0)
    right, wrong = (answered(chance, is_wrong, 1) for is_wrong in (False, True))
    unanswered = entry(0.1, 1, model="colours", at=1e9, state="deleted")
    gone = [replace(each, case_id=None, lottery=0.1) for each in (right, wrong, unanswered)]
    assert [post(gone, read).lost for read in (kept_apart_sample, even_sample)] == [2, 2]


def test_referrals_from_a_time_without_audits_are_in_no_sample(post):
    chance = random.Random(0)
    verdict = {"state": "closed", "outcome": "label", "truth": "blue", "result": "wrong"}
    referred = entry(0.5, 0, model="colours", at=1e9, referred=True, case_id="hard", **verdict)
    accepted, audited = entry(0.5, 0, model="colours", at=1e9), answered(chance, False, 1)
    sample = post([referred, accepted, audited], even_sample)
    assert [drawn.case_id for drawn in sample.inside] == [audited.case_id]
