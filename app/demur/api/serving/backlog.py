"""The work that the service has taken on, bounded in images and in bytes."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from demur.errors import DemurError
from demur.images import ImageLimits

HasLeft = Callable[[], Awaitable[bool]]


class OverloadedError(DemurError):
    code = "overloaded"


class CallerLeftError(DemurError):
    code = "caller_left"

    def __init__(self) -> None:
        super().__init__("The caller closed the connection.")


@dataclass
class _Load:
    images: int = 0
    size: int = 0


class Backlog:
    """A request that is alone is always let in, so that none is refused for ever."""

    def __init__(self, most_images: int, most_bytes: float) -> None:
        self._most_images, self._most_bytes = most_images, most_bytes
        self._total = _Load()
        self._lock = threading.Condition()
        self._decoders = 0

    @property
    def images(self) -> int:
        return self._total.images

    @property
    def size(self) -> int:
        return self._total.size

    @contextmanager
    def reserve(self, has_left: HasLeft) -> Iterator["Reservation"]:
        """One request's part of it. When the backlog is full, this refuses before any upload."""
        if self._total.images >= self._most_images:
            raise self._refusal("images")
        reservation = Reservation(self, has_left)
        try:
            yield reservation
        finally:
            self.change(reservation.load, -reservation.load.images, -reservation.load.size)

    def change(self, own: _Load, images: int, size: int) -> None:
        with self._lock:
            total = self._total
            if (
                images > 0
                and total.images + images > self._most_images
                and own.images < total.images
            ):
                raise self._refusal("images")
            if size > 0 and total.size + size > self._most_bytes and own.size < total.size:
                raise self._refusal("image data")
            for load in (own, total):
                load.images += images
                load.size += size

    def start_decoding(self, own: _Load, size: int) -> None:
        """Waits for room while other images are decoded, since their memory is soon free."""
        with self._lock:
            self._lock.wait_for(
                lambda: not self._decoders or self._total.size + size <= self._most_bytes
            )
            self.change(own, 0, size)
            self._decoders += 1

    def end_decoding(self, own: _Load, size: int) -> None:
        with self._lock:
            self.change(own, 0, -size)
            self._decoders -= 1
            self._lock.notify_all()

    @staticmethod
    def _refusal(what: str) -> OverloadedError:
        return OverloadedError(f"The service holds all the {what} that it can; try again shortly.")


@dataclass(frozen=True)
class Reservation:
    backlog: Backlog
    has_left: HasLeft
    load: _Load = field(default_factory=_Load)

    def take(self, *, images: int = 0, size: int = 0) -> None:
        self.backlog.change(self.load, images, size)

    @contextmanager
    def decoding(self, limits: ImageLimits) -> Iterator[ImageLimits]:
        """Limits that also reserve, from an image's header, the memory to decode it. May block."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size <= reserved:
                return
            if reserved:
                self.take(size=size - reserved)
            else:
                self.backlog.start_decoding(self.load, size)
            reserved = size

        try:
            yield ImageLimits(limits.megabytes, limits.megapixels, reserve)
        finally:
            if reserved:
                self.backlog.end_decoding(self.load, reserved)
