"""Every offline command opens its model on the chosen GPU, and checks it against its reference."""

import pytest
import torch

from demur.core.errors import BundleError, DeviceError
from demur.models import loading
from demur.runtime import session
from demur_training.networks.devices import choose_device
from tests.support.data import demur, write_colours

COMMANDS = {
    "train": "train DATA --out OUT --net small --size 16 --epochs 1 --samples 5",
    "calibrate": "calibrate BUNDLE DATA --rule mean",
    "tune": "tune BUNDLE DATA",
    "evaluate": "evaluate BUNDLE DATA --out OUT",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_gpu_and_the_reference_check_reach(command, store, tmp_path, monkeypatch):
    asked = []

    def open_on_cuda(graph, threads, index, records):
        asked.append(index)
        return session.open_session(graph, "cpu", threads)

    def mismatch(*_):
        raise BundleError("The draws differ.")

    monkeypatch.setenv("DEMUR_GPU", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(session, "usable_gpu", lambda index: None)
    monkeypatch.setattr(session, "_open_on_cuda", open_on_cuda)
    monkeypatch.setattr(loading, "check_reference", mismatch)
    paths = {
        "DATA": write_colours(tmp_path / "data", 90),
        "BUNDLE": store / "colours",
        "OUT": tmp_path / "out",
    }
    ending = demur(*(paths.get(word, word) for word in COMMANDS[command].split()))
    assert "The draws differ." in ending
    assert set(asked) == {3}


def test_torch_trains_on_the_chosen_gpu(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setenv("DEMUR_GPU", "1")
    assert (choose_device("auto"), current) == (torch.device("cuda", 1), [1])
    monkeypatch.setenv("DEMUR_GPU", "2")
    with pytest.raises(DeviceError, match="DEMUR_GPU is 2, but torch sees 2"):
        choose_device("auto")
