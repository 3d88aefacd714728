import random

from demur.review.fair_sample import largest_without_gaps


def test_it_is_the_largest_set_that_trying_every_moment_and_limit_finds():
    chance = random.Random(0)
    for _ in range(200):
        cases = [(str(n), chance.random(), chance.random() < 0.8) for n in range(15)]
        candidates = (
            [case for case in cases[:end] if case[1] < limit]
            for end in range(16)
            for limit in (1, *(case[1] for case in cases))
        )
        whole = [{case[0] for case in each} for each in candidates if all(c[2] for c in each)]
        found = largest_without_gaps(cases)
        assert found in whole
        assert len(found) == max(map(len, whole))


def test_a_reviewer_who_leaves_the_errors_for_later_gets_no_sample_large_enough_to_certify():
    """At a true error of 5%, 157 images without one would certify 2%."""
    chance, misled, misled_by_all_answered = random.Random(0), 0, 0
    for _ in range(200):
        cases = [(str(n), chance.random(), chance.random() > 0.05) for n in range(1_000)]
        misled += len(largest_without_gaps(cases)) >= 157
        misled_by_all_answered += sum(answered for *_, answered in cases) >= 157
    assert misled <= 10
    assert misled_by_all_answered == 200
