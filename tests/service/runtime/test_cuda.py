"""What Demur says when CUDA cannot work. A few lines of C stand in for NVIDIA's driver."""

import os
import shutil
import subprocess
import sys

import pytest

import demur
from demur.runtime import cuda, gpu_graph, session
from tests.support import data

pytestmark = pytest.mark.skipif(
    sys.platform != "linux"
    or not shutil.which("gcc")
    or session.CUDA not in session.load_onnxruntime().get_available_providers(),
    reason="it needs gcc, and ONNX Runtime's CUDA provider for Linux",
)

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return index < 2 ? 0 : 101; }
int cuDeviceGetName(char *name, int size, int device) {
    strncpy(name, device ? "Second" : "First", size);
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? SM / 10 : attribute == 76 ? SM % 10 : -1;
    return 0;
}
"""


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    def install(status=0, version=13_000, sm=90):
        path = tmp_path / "driver.so"
        values = (f"-DSTATUS={status}", f"-DVERSION={version}", f"-DSM={sm}")
        command = ["gcc", "-shared", "-fPIC", *values, "-xc", "-", "-o", path]
        subprocess.run(command, input=DRIVER, text=True, check=True)
        monkeypatch.setattr(cuda, "DRIVER", str(path))

    return install


@pytest.fixture
def libraries_found(monkeypatch):
    monkeypatch.setattr(session, "check_libraries", lambda *_: None)
    monkeypatch.setattr(session, "_preload_libraries", lambda: None)


@pytest.mark.parametrize(
    ("driver", "gpu", "cause", "warns"),
    [
        (None, 0, "no NVIDIA driver", False),
        ({"status": 100}, 0, "finds no usable GPU", False),
        ({"status": 803}, 0, "cuInit returned 803", True),
        ({"version": 12_080}, 0, "supports CUDA 12.8, and ONNX Runtime needs CUDA 13", True),
        ({"version": 12_080}, 0, "Install driver 580 or later", True),
        ({}, 2, "DEMUR_GPU is 2, but the driver shows 2", True),
    ],
)
def test_cuda_and_doctor_name_the_cause_and_auto_takes_the_cpu(
    store, install_driver, monkeypatch, capfd, caplog, driver, gpu, cause, warns
):
    monkeypatch.setenv("DEMUR_GPU", str(gpu))
    monkeypatch.setattr(cuda, "DRIVER", str(store / "absent.so"))
    if driver is not None:
        install_driver(**driver)
    # Whatever another test has made of Demur's logger, this one hears it.
    monkeypatch.setattr(session.log, "handlers", [caplog.handler])
    with pytest.raises(demur.DeviceError, match=cause) as raised:
        demur.load(store / "colours", device="cuda")
    assert "extra" not in str(raised.value)
    assert demur.load(store / "colours").source.provider == session.CPU
    assert (cause in caplog.text) == warns
    assert capfd.readouterr().out == ""
    assert data.demur("doctor", "--model-store", store) is None
    assert cause in capfd.readouterr().out


def test_each_missing_library_is_named(tmp_path, monkeypatch):
    def not_on_the_path(name):
        raise OSError(name)

    monkeypatch.setattr(cuda.ctypes, "CDLL", not_on_the_path)
    (folder := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    for name in ("cudart.so.13", "cublasLt.so.13", "cublas.so.13", "curand.so.10", "cudnn.so.9"):
        with pytest.raises(cuda.NoCudaError, match=f"lib{name} is missing. The 'gpu' extra"):
            cuda.check_libraries(tmp_path, 13)
        (folder / f"lib{name}").touch()
    cuda.check_libraries(tmp_path, 13)


@pytest.mark.parametrize("fails_in", ["opening", "running"])
@pytest.mark.parametrize(("sm", "supported"), [(70, False), (87, True), (100, False), (120, True)])
def test_a_failure_names_the_gpu_and_whether_it_is_supported(
    store, install_driver, libraries_found, monkeypatch, fails_in, sm, supported
):
    def fail(*_, **__):
        raise RuntimeError("no kernel image is available")

    really_open = session._open

    def pretend(graph, providers, threads):
        opened = really_open(graph, [session.CPU], threads)
        opened.get_providers = lambda: [session.CUDA]
        return opened

    install_driver(sm=sm)
    monkeypatch.setenv("DEMUR_GPU", "1")
    monkeypatch.setattr(session, "_open", fail if fails_in == "opening" else pretend)
    monkeypatch.setattr(session.Graph, "_run_once", fail)
    monkeypatch.setattr(gpu_graph, "_memory_of", lambda *_: gpu_graph.Memory("cpu", 0))
    described = rf"GPU 1 \(Second, compute capability {sm / 10}\).*no kernel image"
    with pytest.raises(demur.DeviceError, match=described) as raised:
        demur.load(store / "colours", device="cuda")
    assert ("not supported" not in str(raised.value)) == supported


def test_a_dropped_provider_is_noticed_and_standard_error_is_left_alone(
    store, install_driver, libraries_found, monkeypatch, capfd
):
    really_open = session._open

    def open_without_cuda(graph, providers, threads):
        os.write(2, b"a line from another thread\n")
        return really_open(graph, [session.CPU], threads)

    install_driver()
    monkeypatch.setattr(session, "_open", open_without_cuda)
    with pytest.raises(demur.DeviceError, match="could not load its provider"):
        demur.load(store / "colours", device="cuda")
    assert "a line from another thread" in capfd.readouterr().err
