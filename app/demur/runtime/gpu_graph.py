"""A graph on a GPU: where its memory comes from, and which session runs each shape."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.core.settings import Device, Settings
from demur.runtime.gpu_thread import Held, Result, on_gpu_thread
from demur.runtime.session import (
    CUDA,
    HOST,
    Graph,
    Inputs,
    OutOfMemoryError,
    Session,
    Value,
    Values,
    bind_inputs,
    load_onnxruntime,
    naming_memory_errors,
    open_session,
    run_bound,
    run_options,
)

# A graph's further sessions: how many, and the most bytes that their weights take together.
MOST_SESSIONS, MOST_WEIGHTS = 8, 2**30
NOTHING = '<ir_version: 8, opset_import: ["": 18]> same (float[1] x) => (float[1] y) {y = Neg(x)}'


class Memory:
    """Memory on the device that can be given back, which ONNX Runtime's own for values cannot.

    It belongs to a session that computes nothing, since a replay writes all over its session's.
    """

    def __init__(self, device: Device, gpu: int) -> None:
        graph = onnx.parser.parse_model(NOTHING).SerializeToString()
        # With the default strategy, blocks double in size and the first is never given back.
        self._session = open_session(
            graph, device, 1, gpu, arena_extend_strategy="kSameAsRequested"
        )
        is_cuda = self._session.get_providers()[0] == CUDA
        self.place = ("cuda", gpu) if is_cuda else HOST
        self._shrinking = run_options()
        arena = f"gpu:{gpu}" if is_cuda else "cpu:0"
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)

    def allocate(self, shape: list[int], element_type: Any) -> Value:
        value = self._session.create_ortvalue_from_shape_and_type(shape, element_type, *self.place)
        # Python's wrapper would let no other session use it.
        return load_onnxruntime().OrtValue(value._get_c_value())

    def give_back(self) -> None:
        self._session.run(None, {"x": np.zeros(1, np.float32)}, self._shrinking)


_memory_of = functools.cache(Memory)


class DeviceValue(Held):
    """A tensor on the device, which any thread may ask about."""

    def shape(self) -> list[int]:
        return list(self.item.shape())

    def data_ptr(self) -> int:
        return int(self.item.data_ptr())

    def tensor_size_in_bytes(self) -> int:
        return int(self.item.tensor_size_in_bytes())


class Plans:
    """A further session for each shape of input that keeps coming back.

    A convolution keeps cuDNN's plan for its last shape only, and planning takes many times as
    long as a run. Opening a session takes longer still, so a shape has to earn one.
    """

    everyone: ClassVar[WeakSet["Plans"]] = WeakSet()

    def __init__(
        self,
        first: Session,
        open_another: Callable[[], Session],
        most: int,
        after_closing: Callable[[], None],
    ) -> None:
        self._hold = functools.partial(Held, then=after_closing)
        self._first, self._open_another, self._most = self._hold(first), open_another, most
        self._further: dict[Hashable, Held] = {}
        self._runs = Counter[Hashable]()
        # What the first session has plans for.
        self._planned: Hashable = None
        self.everyone.add(self)

    def session_for(self, shapes: Hashable) -> Session:
        self._runs[shapes] += 1
        if shapes != self._planned and shapes not in self._further and self._has_earned(shapes):
            self._further[shapes] = self._hold(self._open_another())
        if shapes in self._further:
            return self._further[shapes].item
        return self.first_for(shapes)

    def first_for(self, shapes: Hashable) -> Session:
        self._planned = shapes
        return self._first.item

    def _has_earned(self, shapes: Hashable) -> bool:
        """If all are taken, that of a shape with under half as many runs is closed."""
        if self._runs[shapes] < 3 or not self._most:
            return False
        if len(self._further) == self._most:
            rarest = min(self._further, key=self._runs.__getitem__)
            if self._runs[shapes] <= 2 * self._runs[rarest]:
                return False
            del self._further[rarest]
        return True

    @classmethod
    def close_further(cls) -> None:
        """Memory has run out. From now on, each graph has at most half as many as it had."""
        for plans in cls.everyone:
            if plans._further:
                plans._most = len(plans._further) // 2
                plans._further.clear()


class GpuGraph(Graph):
    """All that it does and frees happens on the GPU's thread. A CPU can stand in for the GPU."""

    # Whether its runs can be recorded as CUDA graphs.
    records = False

    def __init__(self, graph: bytes, settings: Settings) -> None:
        where = settings.device, settings.threads, settings.gpu
        records = str(int(self.records))

        def open_first() -> None:
            session = open_session(graph, *where, enable_cuda_graph=records)
            self._describe(session)
            self._memory = _memory_of(settings.device, settings.gpu)
            most = min(MOST_SESSIONS, MOST_WEIGHTS // len(graph)) if b"Conv" in graph else 0
            another = functools.partial(open_session, graph if most else b"", *where)
            self._plans = Plans(session, another, most, self._memory.give_back)

        _with_room(open_first)

    def upload(self, array: NDArray[Any]) -> Value:
        def make() -> DeviceValue:
            value = self._memory.allocate(list(array.shape), array.dtype.type)
            value.update_inplace(np.ascontiguousarray(array))
            return DeviceValue(value, self._memory.give_back)

        return _with_room(make)

    def download(self, value: Value) -> NDArray[Any]:
        return _with_room(lambda: np.array(value.item.numpy()))

    def run(self, inputs: Inputs, to_host: str | None) -> Values:
        def run() -> Values:
            session = self._plans.session_for(_shapes(inputs))
            outputs = self._run_once(session, _items(inputs), self._memory.place)
            # These lie in the session's own memory, which a replay uses as if nothing else did.
            return {n: on_host(v) if n == to_host else self._copy(v) for n, v in outputs.items()}

        return _with_room(run)

    def run_first(self, inputs: Inputs) -> dict[str, NDArray[Any]]:
        """Run in the session that records, which then has the plans and memory to do so."""

        def run() -> dict[str, NDArray[Any]]:
            session = self._plans.first_for(_shapes(inputs))
            outputs = self._run_once(session, _items(inputs), self._memory.place)
            return {name: np.array(value.numpy()) for name, value in outputs.items()}

        return _with_room(run)

    def bind(self, inputs: Inputs, outputs: Inputs, graph_id: int) -> Callable[[], None]:
        """A run between fixed buffers. On CUDA, the first is recorded and the others replay it.

        Call both on the GPU's thread.
        """
        session = self._plans.first_for(_shapes(inputs))
        binding = bind_inputs(session, _items(inputs))
        for name, value in _items(outputs).items():
            binding.bind_ortvalue_output(name, value)
        held = Held((session, binding, run_options(graph_id)), self._memory.give_back)
        return functools.partial(_run_held, held, (inputs, outputs))

    def _copy(self, value: Value) -> DeviceValue:
        """Its memory serves the next run, and is given back with the graph's."""
        copy = self._memory.allocate(value.shape(), value.element_type())
        copy.update_inplace(value)
        return DeviceValue(copy)


def on_host(value: Value) -> Value:
    """A copy that holds nothing of the GPU's."""
    form = value.shape(), value.element_type(), *HOST
    copy = load_onnxruntime().OrtValue.ortvalue_from_shape_and_type(*form)
    copy.update_inplace(value)
    return copy


def _run_held(held: Held, _kept_alive: object) -> None:
    run_bound(*held.item)


def _items(values: Inputs) -> Inputs:
    return {name: v if isinstance(v, np.ndarray) else v.item for name, v in values.items()}


def _shapes(inputs: Inputs) -> Hashable:
    return tuple(v.shape if isinstance(v, np.ndarray) else (*v.shape(),) for v in inputs.values())


def _with_room(work: Callable[[], Result]) -> Result:
    """On the GPU's thread. If memory runs out, every model's further sessions go first."""

    def attempt() -> Result:
        with naming_memory_errors():
            return work()

    try:
        return on_gpu_thread(attempt)
    except OutOfMemoryError:
        on_gpu_thread(Plans.close_further)
    return on_gpu_thread(attempt)
