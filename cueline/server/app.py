"""The ASGI application: its routes, and the lifecycle of each connection."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
from loguru import logger

from cueline.actors.protocols import Transport
from cueline.extras import require_extra
from cueline.journal import Journal
from cueline.journal.sqlite import resolve_journal
from cueline.runtime.log import log_failure
from cueline.trace import Trace

with require_extra("server"):
    from starlette import status
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Route, Router, WebSocketRoute
    from starlette.types import Receive, Scope, Send
    from starlette.websockets import WebSocket, WebSocketDisconnect
    from twilio.twiml.voice_response import VoiceResponse

    from cueline.adapters import browser, twilio, websocket
    from cueline.adapters.websocket import CloseConnectionError, WebSocketTransport
    from cueline.server import authentication, resuming, static_files

_HANDSHAKE_TIMEOUT_SECONDS = 5
_BODY_TIMEOUT_SECONDS = 10
_SESSION_CLOSE_TIMEOUT_SECONDS = 60  # how long `drain` waits for sessions after it has hung up
_SHUTDOWN_REASON = "the server is shutting down"


@dataclass(frozen=True)
class Call:
    """The metadata of an incoming call, which `CallServer` passes to its `answer` callback."""

    kind: Literal["browser", "twilio"]
    id: str
    """Twilio's call SID, or an ID that the server generated. A browser never chooses it."""
    parameters: Mapping[str, str]
    """Twilio's stream parameters, with `From` and `To`; or the page's query, which the caller controls."""
    journal: Journal | None = None
    trace: Trace | None = None

    @property
    def session_options(self) -> dict[str, Any]:
        """Keyword arguments for this call's `Session`."""
        return {"call_id": self.id, "journal": self.journal, "trace": self.trace}


CallHandler = Callable[[Transport, Call], Awaitable[None]]
_Handshake = Callable[[WebSocket], Awaitable[tuple[WebSocketTransport, Call]]]


class CallServer:
    """An ASGI application that serves the web page, browser calls and Twilio calls.

    Args:
        answer: Handles one call: it opens a `Session` on the transport, and returns when that has closed.
            It is cancelled if the caller disconnects before the session has started.
        token: The secret that browsers must send, of at least 16 characters. If None, only browsers on this
            machine are accepted.
        twilio_auth_token: Verifies Twilio's signatures and authenticates to its REST API. If None, Twilio's
            requests are rejected.
        twilio_api_url: Overrides the base URL of Twilio's REST API.
        public_url: This application's HTTPS URL as Twilio requests it, if a proxy rewrites the host or path.
        origins: The origins of other sites whose pages may connect.
        max_calls: The maximum number of concurrent calls.
        show_tools: Whether to send tool calls and their results to every browser.
        tools_token: A secret of at least 16 characters. A browser that sends it as its token receives tool
            calls even if `show_tools` is false. It is for a server with no `token`, and admits nobody.
        journal: The journal from which calls resume, or the path of a SQLite one.
        trace: The directory for each call's trace.

    Raises:
        ValueError: A token is too short, `max_calls` is below 1, or a URL or an origin has a wrong scheme.
        TypeError: `origins` is a string, or `show_tools` is not a bool.
    """

    def __init__(
        self,
        answer: CallHandler,
        *,
        token: str | None = None,
        twilio_auth_token: str | None = None,
        twilio_api_url: str | None = None,
        public_url: str | None = None,
        origins: Collection[str] = (),
        max_calls: int = 100,
        show_tools: bool = False,
        tools_token: str | None = None,
        journal: Journal | str | os.PathLike[str] | None = None,
        trace: Trace | str | os.PathLike[str] | None = None,
    ) -> None:
        for name, secret in (("token", token), ("tools_token", tools_token)):
            if secret is not None and len(secret) < authentication.MIN_TOKEN_LENGTH:
                raise ValueError(f"{name} must have at least {authentication.MIN_TOKEN_LENGTH} characters")
        if public_url is not None and not public_url.startswith("https://"):
            raise ValueError("public_url must start with https://")
        if twilio_api_url is not None and not authentication.is_secure_url(twilio_api_url):
            raise ValueError("twilio_api_url must start with https://, unless its host is loopback")
        self._allowed_origins = _normalize_origins(origins)
        if max_calls < 1:
            raise ValueError(f"max_calls must be at least 1, got {max_calls}")
        if not isinstance(show_tools, bool):
            raise TypeError(f"show_tools must be True or False, got {show_tools!r}")
        self._answer = answer
        self._token = token
        self._twilio_auth_token = twilio_auth_token
        self._twilio_api_url = twilio_api_url
        self._public_url = public_url
        self._max_calls = max_calls
        self._show_tools = show_tools
        self._tools_token = tools_token
        self._journal = resolve_journal(journal)
        self._trace = None if trace is None else Trace.from_value(trace).as_directory()
        self._transports: set[WebSocketTransport] = set()
        self._slots: dict[object, WebSocketTransport] = {}
        """The transports that count toward `max_calls`. A superseded one stays only in `_transports`."""
        self._session_ended = asyncio.Event()
        self._is_draining = False
        self._router = Router(
            [
                WebSocketRoute("/call", self._handle_browser_socket),
                Route("/twilio", self._handle_twilio_webhook, methods=["POST"]),
                WebSocketRoute("/twilio/stream", self._handle_twilio_socket),
                Route("/health", self._handle_health_check),
                *static_files.create_page_routes(),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def drain(self, seconds: float) -> None:
        """Reject new calls, and wait for the live ones to end.

        Args:
            seconds: How long live calls may continue. The remaining ones are then hung up, and their running
                writes are awaited for up to 60 s more.
        """
        self._is_draining = True
        hang_up_timer = asyncio.get_running_loop().call_later(seconds, self._end_all_connections)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds + _SESSION_CLOSE_TIMEOUT_SECONDS):
                while self._transports:
                    self._session_ended.clear()
                    await self._session_ended.wait()
        hang_up_timer.cancel()

    def _end_all_connections(self) -> None:
        for transport in self._transports:
            transport.end_connection(CloseConnectionError(_SHUTDOWN_REASON, status.WS_1001_GOING_AWAY))

    def _get_busy_reason(self, call_id: str | None = None) -> str | None:
        if self._is_draining:
            return _SHUTDOWN_REASON
        if len(self._slots) >= self._max_calls and call_id not in self._slots:
            return f"the server is at its limit of {self._max_calls} calls"
        return None

    async def _handle_health_check(self, _: Request) -> Response:
        if busy_reason := self._get_busy_reason():
            return PlainTextResponse(busy_reason, status.HTTP_503_SERVICE_UNAVAILABLE)
        return PlainTextResponse("ok")

    async def _handle_browser_socket(self, socket: WebSocket) -> None:
        if authentication.is_origin_allowed(socket, self._allowed_origins):
            await self._accept_connection(socket, self._run_browser_handshake)
        else:
            logger.warning("Rejected a connection from the origin {!r}", socket.headers["origin"])
            await socket.close()

    async def _run_browser_handshake(self, socket: WebSocket) -> tuple[WebSocketTransport, Call]:
        if self._token is None and not authentication.is_local_connection(socket):
            raise CloseConnectionError(
                "this server has no token, so it accepts calls only from its own machine"
            )
        start_message = msgspec.json.decode(await websocket.receive_frame(socket), type=browser.StartMessage)
        if self._token is not None and not authentication.is_token_valid(start_message.token, self._token):
            raise CloseConnectionError("the token is missing or wrong")
        has_tools_token = self._tools_token is not None and authentication.is_token_valid(
            start_message.token, self._tools_token
        )
        show_tools = self._show_tools or has_tools_token
        transport = browser.BrowserTransport(socket, start_message, show_tools=show_tools)
        call_id = await self._assign_browser_call_id(socket, start_message.resume)
        call = Call("browser", call_id, start_message.parameters, journal=self._journal, trace=self._trace)
        return transport, call

    async def _assign_browser_call_id(self, socket: WebSocket, client_key: str) -> str:
        """Return the call ID. With a journal, also send its resume key to the browser."""
        if self._journal is None:
            return str(uuid.uuid4())
        try:
            resume_key = await resuming.resolve_resume_key(client_key, self._journal)
        except Exception as error:
            log_failure("The journal could not be read", error)
            raise _create_internal_error() from None
        await socket.send_json({"type": "resumable", "key": resume_key})
        return resuming.derive_call_id(resume_key)

    async def _handle_twilio_webhook(self, request: Request) -> Response:
        body = await _read_body(request)
        if isinstance(body, Response):
            return body
        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        url = authentication.build_external_url(request, self._public_url, "https")
        if query := request.scope["query_string"]:
            url += f"?{query.decode(errors='replace')}"
        if rejection_reason := self._get_twilio_rejection_reason(request, [url], form):
            return PlainTextResponse(rejection_reason, status.HTTP_403_FORBIDDEN)
        twiml = VoiceResponse()
        if self._get_busy_reason(form.get("CallSid")):
            twiml.reject(reason="busy")
        else:
            stream_url = authentication.build_external_url(request, self._public_url, "wss") + "/stream"
            stream = twiml.connect().stream(url=stream_url)
            for name in ("From", "To"):
                stream.parameter(name=name, value=form.get(name, ""))
        return Response(str(twiml), media_type="text/xml")

    async def _handle_twilio_socket(self, socket: WebSocket) -> None:
        url = authentication.build_external_url(socket, self._public_url, "wss")
        candidate_urls = [url, f"{url}/"]  # Twilio may sign the URL with a trailing slash
        if self._get_twilio_rejection_reason(socket, candidate_urls, form={}):
            await socket.close()
        else:
            await self._accept_connection(socket, self._run_twilio_handshake)

    async def _run_twilio_handshake(self, socket: WebSocket) -> tuple[WebSocketTransport, Call]:
        metadata = await twilio.receive_stream_metadata(socket)
        call_id = metadata.call_sid
        if not call_id or call_id.startswith(resuming.BROWSER_CALL_ID_PREFIX):
            raise CloseConnectionError("the stream's callSid is not a Twilio call's")
        transport = twilio.TwilioTransport(
            socket, metadata, auth_token=self._twilio_auth_token, api_url=self._twilio_api_url
        )
        call = Call("twilio", call_id, metadata.custom_parameters, journal=self._journal, trace=self._trace)
        return transport, call

    def _get_twilio_rejection_reason(
        self, connection: Request | WebSocket, urls: list[str], form: Mapping[str, str]
    ) -> str | None:
        if not self._twilio_auth_token:
            return "this server has no Twilio auth token"
        if authentication.has_valid_twilio_signature(connection, self._twilio_auth_token, urls, form):
            return None
        logger.warning("Twilio's signature does not match {!r}; check that this is the public URL", urls[0])
        return "the signature does not match"

    async def _accept_connection(self, socket: WebSocket, run_handshake: _Handshake) -> None:
        await socket.accept()
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
                transport, call = await run_handshake(socket)
            if busy_reason := self._get_busy_reason(call.id):
                raise CloseConnectionError(busy_reason, status.WS_1013_TRY_AGAIN_LATER)
        except WebSocketDisconnect:
            pass
        except TimeoutError:
            await websocket.close_socket(socket, CloseConnectionError("no start message came"))
        except (msgspec.DecodeError, RecursionError) as error:
            await websocket.close_socket(socket, CloseConnectionError(f"a malformed start message: {error}"))
        except CloseConnectionError as error:
            await websocket.close_socket(socket, error)
        else:
            await self._run_in_slot(transport, call)

    async def _run_in_slot(self, transport: WebSocketTransport, call: Call) -> None:
        # Without a journal nothing resumes, so two connections with one ID are independent sessions.
        slot_key = transport if self._journal is None else call.id
        if previous_transport := self._slots.get(slot_key):
            previous_transport.mark_superseded()
        self._slots[slot_key] = transport
        self._transports.add(transport)
        try:
            await self._run_call_handler(transport, call)
        finally:
            if self._slots.get(slot_key) is transport:
                del self._slots[slot_key]
            self._transports.discard(transport)
            self._session_ended.set()

    async def _run_call_handler(self, transport: WebSocketTransport, call: Call) -> None:
        try:
            async with transport, asyncio.timeout(None) as cancel_scope:
                # Until a session is listening, nothing else would detect a disconnect and stop the handler.
                transport.on_end_before_listen = lambda: cancel_scope.reschedule(0)
                try:
                    await self._answer(transport, call)
                except Exception as error:
                    log_failure(f"The call {call.id} failed", error)
                    transport.end_connection(_create_internal_error())
                finally:
                    transport.on_end_before_listen = None
        except TimeoutError:
            logger.info("The call {} ended before it was answered", call.id)


def _normalize_origins(origins: Collection[str]) -> set[str]:
    if isinstance(origins, str):
        raise TypeError(f"origins must be a list, got the string {origins!r}")
    for origin in origins:
        if not origin.startswith(("http://", "https://")):
            raise ValueError(f"the origin {origin} must start with http:// or https://")
    return {origin.rstrip("/") for origin in origins}


async def _read_body(request: Request) -> bytes | Response:
    """Return the body, or an error response if it exceeds the size limit or the timeout."""
    body = b""
    try:
        with suppress(ClientDisconnect):  # a partial body fails the signature check
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > websocket.MAX_MESSAGE_BYTES:
                        reason = f"the body is over {websocket.MAX_MESSAGE_BYTES} bytes"
                        return PlainTextResponse(reason, status.HTTP_413_CONTENT_TOO_LARGE)
    except TimeoutError:
        reason = f"the body did not arrive within {_BODY_TIMEOUT_SECONDS} s"
        return PlainTextResponse(reason, status.HTTP_408_REQUEST_TIMEOUT, {"Connection": "close"})
    return body


def _create_internal_error() -> CloseConnectionError:
    """The reason omits the exception's text, which may contain secrets."""
    return CloseConnectionError("the call failed; see the server's log", status.WS_1011_INTERNAL_ERROR)
