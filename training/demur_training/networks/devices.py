"""Where torch trains, and with which numbers."""

import torch

from demur.core.errors import DeviceError
from demur.core.settings import read_settings


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "it finds no GPU or driver" if torch.version.cuda else "it is a CPU-only build"
        raise DeviceError(f"torch {torch.__version__} cannot use CUDA: {cause}.")
    index, count = read_settings().gpu, torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"DEMUR_GPU is {index}, but torch sees {count} GPU(s), numbered from 0.")
    torch.cuda.set_device(index)  # Questions such as that about bfloat16 go to the current one.
    return torch.device("cuda", index)


def half_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
