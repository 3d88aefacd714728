"""Checks of NVIDIA's driver, GPU and libraries, so that a CUDA failure can name its cause."""

import ctypes
import sys
from dataclasses import dataclass
from pathlib import Path

from demur.core.errors import DeviceError

WINDOWS = sys.platform == "win32"
DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
# The first driver for each major version of CUDA.
OLDEST_DRIVERS = {12: 525, 13: 580}
# The compute capabilities in ONNX Runtime 1.32's wheel. A kernel also runs on a later minor one.
KERNELS = ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0))
# Constants of the driver's API.
NO_DEVICE = 100
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


class NoCudaError(DeviceError):
    """This machine is not set up for CUDA. With the device `auto`, that needs no warning."""


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        major, minor = self.capability
        return f"GPU {self.index} ({self.name}, compute capability {major}.{minor})"

    @property
    def supported(self) -> bool:
        major, minor = self.capability
        return any((major, earlier) in KERNELS for earlier in range(minor + 1))

    def failure(self, cause: object) -> DeviceError:
        """The error for a failure on this GPU.

        An unsupported GPU is still tried, since another ONNX Runtime may support it.
        """
        one_line = " ".join(str(cause).split()).rstrip(".")
        message = f"CUDA does not work on {self}: {one_line}."
        if not self.supported:
            listed = ", ".join(f"{major}.{minor}" for major, minor in KERNELS)
            message += f" This GPU is not supported: ONNX Runtime 1.32 has kernels for {listed}."
        return DeviceError(message)


def find_gpu(index: int, cuda_major: int) -> Gpu:
    """Ask the driver for GPU number `index`, and check that it can run that version of CUDA."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise NoCudaError(
            f"CUDA does not work: no NVIDIA driver is installed ({DRIVER} cannot be loaded)."
        ) from None
    status = driver.cuInit(0)
    if status:
        raise (NoCudaError if status == NO_DEVICE else DeviceError)(
            f"CUDA does not work: the NVIDIA driver finds no usable GPU (cuInit returned {status})."
        )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        status = driver[function](ctypes.byref(answer), *arguments)
        if status:
            raise DeviceError(f"CUDA does not work: the driver's {function} returned {status}.")
        return answer.value

    # The version comes as 1000 * major + 10 * minor.
    major, minor = divmod(ask("cuDriverGetVersion") // 10, 100)
    if major < cuda_major:
        needed = OLDEST_DRIVERS.get(cuda_major)
        raise DeviceError(
            f"CUDA does not work: the NVIDIA driver is too old. It supports CUDA {major}.{minor}, "
            f"and ONNX Runtime needs CUDA {cuda_major}. "
            + (f"Install driver {needed} or later." if needed else "Install a newer driver.")
        )
    count = ask("cuDeviceGetCount")
    if index >= count:
        raise DeviceError(
            f"CUDA does not work: DEMUR_GPU is {index}, but the driver shows {count} GPU(s), "
            "numbered from 0."
        )
    device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    capability = (
        ask("cuDeviceGetAttribute", CAPABILITY_MAJOR, device),
        ask("cuDeviceGetAttribute", CAPABILITY_MINOR, device),
    )
    return Gpu(index, name.value.decode(errors="replace"), capability)


def check_libraries(site_packages: Path, cuda_major: int) -> None:
    """Look where ONNX Runtime will. It would only print what it lacks, or fail in its first run."""
    versions = {"cudart": cuda_major, "cublasLt": cuda_major, "cublas": cuda_major}
    versions |= {"curand": 10, "cudnn": 9}
    for library, version in versions.items():
        name = f"{library}64_{version}.dll" if WINDOWS else f"lib{library}.so.{version}"
        if any(any((site_packages / folder).rglob(name)) for folder in ("nvidia", "torch/lib")):
            continue
        try:
            ctypes.CDLL(name)
        except OSError:
            raise NoCudaError(
                f"CUDA does not work: {name} is missing. The 'gpu' extra installs it."
            ) from None
