"""`scripts/check-gpu`, with the CPU standing in for the GPU."""

import pytest

from benchmarks.gpu import material
from benchmarks.gpu.__main__ import main
from demur.runtime import cuda, trunk


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")
    monkeypatch.setattr(material.write_discs, "__defaults__", (90,))


def test_it_checks_and_times(capsys):
    assert main(["--stand-in", "--only", "imported-sgld", "time-resnet"]) is None
    printed = capsys.readouterr().out
    assert "ok. Scores differ by" in printed
    assert "given up" not in printed
    assert "| A tiny ResNet, imported, 10 classes |" in printed


def test_it_names_a_device_that_answers_otherwise_and_goes_on(monkeypatch, capsys):
    really_run = trunk.Trunk.run

    def careless(self, pixels):
        # The start-up check shows copies of one image, so it cannot notice this.
        return really_run(self, pixels[::-1] if self.settings.as_on_gpu else pixels)

    monkeypatch.setattr(trunk.Trunk, "run", careless)
    parts = ["imported-laplace", "imported-none"]
    assert main(["--stand-in", "--only", *parts]) == f"Failed: {', '.join(parts)}."
    assert capsys.readouterr().out.count("FAILED. RuntimeError") == 2


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(cuda, "DRIVER", "absent.so")
    assert "CUDA does not work" in main([])
