"""ONNX Runtime sessions, on the device that was asked for or with the reason why not."""

import functools
import logging
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DeviceError
from demur.core.settings import Device
from demur.runtime.cuda import Gpu, NoCudaError, check_libraries, find_gpu
from demur.runtime.gpu_thread import on_gpu_thread
from demur.runtime.threads import usable_cores

# ONNX Runtime ships no type information.
Session = Any
Value = Any
Inputs = Mapping[str, Value | NDArray[Any]]

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
# TF32 would move scores across thresholds fitted on a CPU. ONNX Runtime still uses it for a shape
# that has no other plan, so the warm-up checks each batch size against the bundle's reference.
# The default search for a convolution algorithm would be paid again for each new batch size.
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
HOST = ("cpu", 0)
NOT_RECORDED = -1
OUT_OF_MEMORY = re.compile(
    "Failed to allocate|Available memory of|out of memory|ALLOC_FAILED|bad_alloc"
)

Values = dict[str, Value]

log = logging.getLogger("demur")


@functools.cache
def load_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at import.
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    return onnxruntime


class OutOfMemoryError(DeviceError):
    code = "out_of_memory"


class Graph:
    """A loaded graph whose inputs and outputs stay on its device between runs: here, the CPU."""

    def __init__(self, graph: bytes, threads: int | None) -> None:
        self._session = open_session(graph, "cpu", threads)
        self._describe(self._session)

    def _describe(self, session: Session) -> None:
        self.provider = str(session.get_providers()[0])
        self.input_names = {each.name for each in session.get_inputs()}
        self._batch = session.get_inputs()[0].shape[0]
        self._outputs = {each.name: each.shape[1:] for each in session.get_outputs()}
        self._options = run_options()

    def fixed_batch(self) -> int | None:
        """The length of the first input's first axis, if the graph fixes it."""
        return self._batch if isinstance(self._batch, int) else None

    def output_shapes(self) -> dict[str, list[int]]:
        """Each output's shape, without the batch axis."""
        return {name: [n for n in s if isinstance(n, int)] for name, s in self._outputs.items()}

    def upload(self, array: NDArray[Any]) -> Value:
        with naming_memory_errors():
            return load_onnxruntime().OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))

    def download(self, value: Value) -> NDArray[Any]:
        with naming_memory_errors():
            return np.array(value.numpy())

    def run(self, inputs: Inputs, to_host: str | None) -> Values:
        """Only the output `to_host` is copied back from the device."""
        with naming_memory_errors():
            return self._run_once(self._session, inputs, HOST)

    def _run_once(self, session: Session, inputs: Inputs, place: tuple[str, int]) -> Values:
        # A binding of its own for each run lets threads share the session.
        binding = bind_inputs(session, inputs)
        for name in self._outputs:
            binding.bind_output(name, *place)
        run_bound(session, binding, self._options)
        return dict(zip(self._outputs, binding.get_outputs(), strict=True))


def bind_inputs(session: Session, inputs: Inputs) -> Any:
    binding = session.io_binding()
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            binding.bind_cpu_input(name, value)
        else:
            binding.bind_ortvalue_input(name, value)
    return binding


def run_bound(session: Session, binding: Any, options: Any) -> None:
    binding.synchronize_inputs()
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()


def run_options(graph_id: int = NOT_RECORDED) -> Any:
    options = load_onnxruntime().RunOptions()
    options.log_severity_level = 4  # A failure is raised, so it need not be printed.
    # Left unset, each run pays for an exception in looking it up.
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


@contextmanager
def naming_memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime tells these apart only by their text.
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError("The device has run out of memory.") from error
        raise


def chosen_device(device: Device, gpu: int) -> Device:
    """`auto` takes the CPU where CUDA is not installed. Any other failure of CUDA is raised."""
    if device == "auto":
        try:
            usable_gpu(gpu)
        except NoCudaError as error:
            log.debug("Using the CPU. %s", error)
            return "cpu"
    return "cpu" if device == "cpu" else "cuda"


def open_session(
    graph: bytes, device: Device, threads: int | None, gpu: int = 0, **cuda_options: str
) -> Session:
    if chosen_device(device, gpu) == "cpu":
        return _open(graph, [CPU], threads)
    return on_gpu_thread(lambda: _open_on_cuda(graph, threads, gpu, cuda_options))


def _open(graph: bytes, providers: list[Any], threads: int | None) -> Session:
    ort = load_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads or usable_cores()
    # Trunk and head take turns, so threads that spun on after one run would slow the other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=False)
    # Python's wrapper would keep the file, a second copy of the weights, for that fallback.
    session._model_bytes = None
    return session


def usable_gpu(index: int) -> Gpu:
    """That GPU, once the driver and libraries that it needs are known to be there."""
    ort = load_onnxruntime()
    if CUDA not in ort.get_available_providers():
        raise NoCudaError("CUDA does not work: this build of ONNX Runtime has no CUDA provider.")
    cuda_major = int(ort.cuda_version.partition(".")[0])
    gpu = find_gpu(index, cuda_major)
    check_libraries(Path(ort.__file__).parents[1], cuda_major)
    return gpu


def _open_on_cuda(graph: bytes, threads: int | None, index: int, more: dict[str, str]) -> Session:
    gpu = usable_gpu(index)
    _preload_libraries()
    options = CUDA_OPTIONS | {"device_id": str(index)} | more
    try:
        with naming_memory_errors():
            session = _open(graph, [(CUDA, options), CPU], threads)
    except OutOfMemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise gpu.failure(error) from error
    # A provider that fails to load raises nothing: the session just goes on without it.
    if session.get_providers()[0] != CUDA:
        raise gpu.failure("ONNX Runtime could not load its provider, and has logged the cause")
    return session


@functools.cache
def _preload_libraries() -> None:
    load_onnxruntime().preload_dlls()


class DeviceCache:
    """Tensors that stay on the device. Past `budget` bytes, the longest unused are forgotten."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held: OrderedDict[Hashable, tuple[Values, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def get(self, key: Hashable, make: Callable[[], Values]) -> Values:
        with self._lock:
            if key not in self._held:
                values = make()
                size = sum(value.tensor_size_in_bytes() for value in values.values())
                self._held[key] = values, size
                self.size += size
            self._held.move_to_end(key)
            self._forget()
            return self._held[key][0]

    def halve(self) -> None:
        with self._lock:
            self._budget = min(self._budget, self.size) // 2
            self._forget()

    def _forget(self) -> None:
        while self.size > self._budget and len(self._held) > 1:
            self.size -= self._held.popitem(last=False)[1][1]
