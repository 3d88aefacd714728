import pytest

from tests.support import mutations


# In service a library's warning is no exception, and the code after it has to cope.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", mutations.TARGETS)
def test_damaged_input_is_accepted_or_refused_and_never_crashes(target, tmp_path):
    counts, crashes, _ = mutations.run(target, range(350), tmp_path)
    assert crashes == {}
    assert counts["accepted"] > 5
    assert counts["refused"] > 50


def test_a_graph_whose_names_are_not_text_is_refused(tmp_path):
    counts, crashes, _ = mutations.run("bundles", [1_757], tmp_path)
    assert (counts["refused"], crashes) == (1, {})
