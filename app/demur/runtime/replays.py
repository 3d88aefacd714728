"""CUDA graphs: a run is recorded once and then replayed, which spares launching each kernel.

A replay reads and writes the very buffers that were recorded. So a recording is for one set of
shapes and of inputs on the device, and it is lent out for as long as its outputs are in use.
On a CPU the same steps are taken, and a replay is an ordinary run.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from demur.core.errors import DeviceError
from demur.core.settings import Settings
from demur.runtime.gpu_graph import GpuGraph, on_host
from demur.runtime.gpu_thread import on_gpu_thread
from demur.runtime.rewrites import DRAWS
from demur.runtime.session import Graph, Inputs, Value
from demur.runtime.tuning import Tuning

MOST_RECORDINGS = 64
TOLERANCE = 1e-5

_may_record = ContextVar("may_record", default=False)


@contextmanager
def recording() -> Iterator[None]:
    """Only the start-up check records, so that a failure to do so never meets a request."""
    token = _may_record.set(True)
    try:
        yield
    finally:
        _may_record.reset(token)


def open_graph(graph: bytes, settings: Settings, tuning: Tuning) -> Graph:
    """`settings` name the device that is used, not `auto`."""
    if settings.device == "cpu" and not settings.as_on_gpu:
        return Graph(graph, settings.threads)
    return (ReplayingGraph if tuning.replays else GpuGraph)(graph, settings)


class _Outputs(dict[str, Value]):
    """Unlike a plain dictionary, it can be referred to weakly."""


@dataclass
class _Recording:
    run: Callable[[], object]
    # The buffer of each input that comes from the host, and the indices that some now hold.
    buffers: dict[str, Value]
    indices: dict[str, bytes]
    outputs: dict[str, Value]
    borrower: Callable[[], object] = lambda: None


class ReplayingGraph(GpuGraph):
    """Keep the dictionary that `run` returns for as long as you use a value on the device."""

    records = True

    def __init__(self, graph: bytes, settings: Settings) -> None:
        super().__init__(graph, settings)
        self.recordings: list[tuple[Hashable, _Recording]] = []

    def run(self, inputs: Inputs, to_host: str | None) -> dict[str, Value]:
        may_record = _may_record.get()
        return on_gpu_thread(lambda: self._run_or_replay(inputs, to_host, may_record))

    def _run_or_replay(
        self, inputs: Inputs, to_host: str | None, may_record: bool
    ) -> dict[str, Value]:
        key = tuple(_identity(name, value) for name, value in inputs.items())
        for recorded, each in self.recordings:
            if recorded == key and each.borrower() is None:
                return self._replay(each, inputs, to_host)
        if not may_record or len(self.recordings) == MOST_RECORDINGS:
            return super().run(inputs, to_host)
        self.recordings.append((key, self._record(inputs)))
        return self._replay(self.recordings[-1][1], inputs, to_host)

    def _record(self, inputs: Inputs) -> _Recording:
        """It is recorded on zeros, so a replay that ignored its inputs would be noticed."""
        expected = self.run_first(inputs)
        arrays = {name: v for name, v in inputs.items() if isinstance(v, np.ndarray)}
        buffers = {name: self.upload(0 * v) for name, v in arrays.items() if name != DRAWS}
        outputs = {name: self.upload(np.zeros_like(values)) for name, values in expected.items()}
        run = self.bind({**inputs, **buffers}, outputs, graph_id=len(self.recordings) + 1)
        run()
        made = _Recording(run, buffers, {}, outputs)
        for name, value in self._replay(made, inputs, None).items():
            scale = max(1, np.abs(expected[name]).max())
            if not np.abs(self.download(value) - expected[name]).max() <= TOLERANCE * scale:
                raise DeviceError(f"A replayed CUDA graph gives another '{name}' than a plain run.")
        return made

    def _replay(self, each: _Recording, inputs: Inputs, to_host: str | None) -> dict[str, Value]:
        for name, buffer in each.buffers.items():
            indices = inputs[name].tobytes() if inputs[name].ndim == 1 else None
            if indices is None or indices != each.indices.get(name):
                buffer.item.update_inplace(np.ascontiguousarray(inputs[name]))
                each.indices[name] = indices or b""
        each.run()
        outputs = _Outputs(each.outputs)
        if to_host:
            outputs[to_host] = on_host(outputs[to_host].item)
        each.borrower = weakref.ref(outputs)
        return outputs


def _identity(name: str, value: Value) -> Hashable:
    """What a recording fixes of an input. The number of draws goes into shapes, on the host."""
    if isinstance(value, np.ndarray):
        return name, value.shape, value.tobytes() if name == DRAWS else None
    return name, tuple(value.shape()), value.data_ptr()
