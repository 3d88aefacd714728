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
