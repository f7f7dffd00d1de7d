"""uvicorn's HTTP protocol, with a timeout for clients that stall.

uvicorn's own keep-alive timer starts only after a response, and any received byte cancels it.
"""

import asyncio

from cueline.extras import require_extra

with require_extra("server"):
    from uvicorn.protocols.http.h11_impl import H11Protocol

REQUEST_TIMEOUT_SECONDS = 10.0


class TimeoutHTTPProtocol(H11Protocol):
    """Abort a connection that blocks on the client for `REQUEST_TIMEOUT_SECONDS`.

    The timer runs until a request's headers are complete, and while the client does not read a response.
    Partial headers do not restart it. The timeout for a request's body is the application's responsibility.
    """

    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timer for the first request's headers."""
        super().connection_made(transport)
        self._update_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timer."""
        super().connection_lost(exc)
        self._cancel_stall_timer()

    def handle_events(self) -> None:
        """Cancel the timer if the received data completes a request's headers."""
        super().handle_events()
        self._update_stall_timer()

    def on_response_complete(self) -> None:
        """Start the timer for the next request's headers."""
        super().on_response_complete()
        self._update_stall_timer()

    def pause_writing(self) -> None:
        """Start the timer, since the client is not reading the response."""
        super().pause_writing()
        self._update_stall_timer()

    def resume_writing(self) -> None:
        """Cancel the timer if a response is still being written."""
        super().resume_writing()
        self._update_stall_timer()

    def _update_stall_timer(self) -> None:
        is_http = self in self.connections  # false after an upgrade to WebSocket, or a disconnect
        is_handling_request = self.cycle is not None and not self.cycle.response_complete
        if not is_http or (is_handling_request and not self.flow.write_paused):
            self._cancel_stall_timer()
        elif self._stall_timer is None:
            # close() would wait for the write buffer to drain, which needs the client to read.
            self._stall_timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self.transport.abort)

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
            self._stall_timer = None
