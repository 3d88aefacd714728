import functools
import os
import sys

import pytest
from filelock import FileLock
from matplotlib.figure import Figure

from tests.support.data import demur, write_digits

RENDER = Figure.savefig


@pytest.fixture(scope="session", autouse=True)
def _no_wasted_work():
    with pytest.MonkeyPatch.context() as patch:
        # A report's figures are still built, but rendering them takes seconds. See `rendered`.
        blank = b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
        patch.setattr(Figure, "savefig", lambda _, file, **options: file.write(blank))
        if "torch" in sys.modules:
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            # Each export would build this table anew, from onnxscript's source.
            build = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
            patch.setattr(ONNXRegistry, "from_torchlib", build)
        yield


@pytest.fixture(scope="module", autouse=True)
def _few_resamples(request):
    """Only the tests of reports look at the bootstrap's intervals."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "reports":
            patch.setattr("demur.core.stats.bootstrap.RESAMPLES", 2)
        yield


@pytest.fixture
def no_report(monkeypatch):
    """A new bundle is finished without its report, whose plots take a while."""
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")


@pytest.fixture
def rendered(monkeypatch):
    """Reports get their real figures."""
    monkeypatch.setattr(Figure, "savefig", RENDER)


def made_once(tmp_path_factory, name, make):
    """A folder that the first worker to need it makes for all."""
    root = tmp_path_factory.getbasetemp()
    parent = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / f"shared-{name}"
    parent.mkdir(exist_ok=True)
    with FileLock(parent.with_suffix(".lock")):
        if not (done := parent.with_suffix(".done")).exists():
            make(parent / "digits")
            done.touch()
    return parent / "digits"


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return made_once(tmp_path_factory, "data", write_digits)


@pytest.fixture(scope="session")
def trained(digits, tmp_path_factory):
    """A bundle from the real command. Copy it before changing it."""

    def train(out):
        options = ("--epochs", 3, "--augment", "none", "--sweep-images", 40, "--samples", 25)
        assert demur("train", digits, "--out", out, *options) is None

    return made_once(tmp_path_factory, "store", train)
