"""A cache of tensors that stay on the device, such as masks that every image needs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from demur.runtime.session import Value

Values = dict[str, Value]


class DeviceCache:
    """Forgets what was used longest ago once it holds more than `budget` bytes."""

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
