import pytest

from tests.support.data import demur, write_digits


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("data") / "digits")


@pytest.fixture(scope="session")
def trained(digits, tmp_path_factory):
    """A bundle from the real command. Copy it before changing it."""
    out = tmp_path_factory.mktemp("store") / "digits"
    options = ("--epochs", 3, "--augment", "none", "--sweep-images", 40)
    assert demur("train", digits, "--out", out, *options) is None
    return out
