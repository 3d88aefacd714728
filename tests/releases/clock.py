"""Setting the clock by which Demur dates cases and lets things run out."""

import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from unittest.mock import patch

# A webhook's signature is dated, so its verifier must agree about the time.
PACKAGES = {"demur", "standardwebhooks"}


class Clock:
    """Runs at the usual pace, some way ahead of the real clock or behind it."""

    def __init__(self, moment):
        self._real_ns = time.time_ns
        self._ahead_ns = round(moment.timestamp() * 1e9) - self._real_ns()

    def shift(self, delta):
        self._ahead_ns += round(delta.total_seconds() * 1e9)

    def time_ns(self):
        return self._real_ns() + self._ahead_ns

    def time(self):
        return self.time_ns() / 1e9


class FollowingDatetime(datetime):
    """`datetime.now` reads the system's clock without going through `time.time`."""

    @classmethod
    def now(cls, tz=None):
        return datetime.fromtimestamp(time.time(), tz)


@contextmanager
def clock_at(moment):
    clock = Clock(moment)
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(time, time=clock.time, time_ns=clock.time_ns))
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in PACKAGES and vars(module).get("datetime") is datetime:
                patches.enter_context(patch.object(module, "datetime", FollowingDatetime))
        yield clock
