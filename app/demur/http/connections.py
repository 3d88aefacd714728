"""Limits on what a connection may do outside a request, where the app cannot see it."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# The parser keeps a request's line, headers and trailers in memory, whatever their size.
MOST_HEADER_BYTES = 2**19


class BoundedProtocol(HttpToolsProtocol):
    """Closes a connection whose next request is too long in coming, or whose reply is not read.

    The first ends idle connections, headers that trickle, and the rest of a body that was refused.
    That body is not cut off at once, since a caller who is still sending would miss the refusal.
    """

    _deadline: asyncio.TimerHandle | None = None
    _reading_deadline: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        if self._reading_deadline:
            self._reading_deadline.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._reading_deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._reading_deadline:
            self._reading_deadline.cancel()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
