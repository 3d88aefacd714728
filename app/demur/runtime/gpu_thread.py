"""The one thread that talks to the GPU.

ONNX Runtime keeps a CUDA graph for the thread that recorded it, and a recording is spoilt by any
other thread that allocates or waits on the device meanwhile.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
NAME = "demur-gpu"

_thread = ThreadPoolExecutor(1, NAME)


def on_gpu_thread(work: Callable[[], Result]) -> Result:
    if threading.current_thread().name.startswith(NAME):
        return work()
    return _thread.submit(work).result()
