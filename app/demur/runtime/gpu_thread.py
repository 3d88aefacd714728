"""The one thread that talks to the GPU.

ONNX Runtime keeps a CUDA graph for the thread that recorded it, and a recording is spoilt by any
other thread that allocates, frees or waits on the device meanwhile.
"""

import atexit
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

# Unlike an executor, this queue may be used by `__del__`, which can interrupt any other code.
_jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
_starting = threading.Lock()


def _serve() -> None:
    for job in iter(_jobs.get, None):
        job()
        del job  # Or what it refers to would stay until the next one.


_thread = threading.Thread(target=_serve, name="demur-gpu", daemon=True)


def _stop() -> None:
    _jobs.put(None)
    _thread.join()


def on_gpu_thread(work: Callable[[], Result]) -> Result:
    """Run the work there, after all that was asked for or dropped before."""
    if threading.current_thread() is _thread:
        return work()
    with _starting:
        if _thread.ident is None:
            _thread.start()
            atexit.register(_stop)
    future: Future[Result] = Future()
    _jobs.put(partial(_settle, future, work))
    try:
        return future.result()
    finally:
        del future  # With an error it would form a cycle, which keeps the caller's model.


def _settle(future: Future[Result], work: Callable[[], Result]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        # The variables of its frames would take sessions and buffers to another thread.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        future.set_exception(error)
        del future, work


class Held:
    """Something of the GPU's. Whichever thread drops this, the GPU's thread frees it.

    Only that thread may take `item`. `then` is called there once it is freed.
    """

    def __init__(self, item: Any, then: Callable[[], object] = lambda: None) -> None:
        self._box, self._then = [item], then

    @property
    def item(self) -> Any:
        return self._box[0]

    def __del__(self) -> None:
        if threading.get_ident() == _thread.ident:
            _free(self._box, self._then)
        else:
            _jobs.put(partial(_free, self._box, self._then))


def _free(box: list[Any], then: Callable[[], object]) -> None:
    box.clear()
    # Nobody waits for this, and an error must not end the thread.
    _settle(Future(), then)
