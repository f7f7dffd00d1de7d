"""A streaming LLM client for any server that implements OpenAI's `/chat/completions`."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any, get_args

from cueline.extras import require_extra
from cueline.messages.chat import Request, ToolCall
from cueline.providers._openai.endpoint import Endpoint, get_content_type
from cueline.providers._openai.request import build_chat_body, infer_dialect
from cueline.providers._openai.stream import CompletionParser
from cueline.providers.openai_errors import ServiceError
from cueline.providers.vendors import OPENAI_URL, Dialect

with require_extra("openai"):
    import httpx
    from httpx_sse import EventSource, ServerSentEvent

_EVENT_STREAM_TYPE = "text/event-stream"
_AFTER_FINISH_TIMEOUT_S = 0.5
_DRAIN_TIMEOUT_S = 0.05

_EventStream = AsyncGenerator[ServerSentEvent]


class OpenAIChat:
    """An LLM on an OpenAI-compatible server.

    Args:
        model: The server's name for the model.
        base_url: The URL under which `/chat/completions` is served.
        api_key: The bearer token. By default, it is read from the environment variable of the vendor at
            `base_url`. An empty string sends none.
        options: Fields to add to every request body, such as `{"temperature": 0.2}`.
        headers: Headers to add to every request.
        keep_alive: Whether to reuse connections. The default is true for HTTPS, where a handshake would
            delay every reply.
        dialect: The request format. The default depends on the vendor at `base_url`, or else on `model`.

    Raises:
        ValueError: `dialect` is unknown, `base_url` is not an HTTP URL, or `api_key` or a header is not
            printable ASCII.
    """

    def __init__(
        self,
        model: str,
        base_url: str = OPENAI_URL,
        api_key: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        keep_alive: bool | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        if dialect not in (None, *get_args(Dialect)):
            raise ValueError(f"dialect must be one of {', '.join(get_args(Dialect))}, not {dialect!r}")
        self.model = model
        self._endpoint = Endpoint(
            model, base_url, "/chat/completions", api_key=api_key, headers=headers, keep_alive=keep_alive
        )
        if dialect is None:
            vendor = self._endpoint.vendor
            dialect = vendor.dialect if vendor else infer_dialect(model)
        self.dialect = dialect
        self._body_fields = {**(options or {}), "model": model, "stream": True}

    def __repr__(self) -> str:
        return f"OpenAIChat({self.model!r}, base_url={self._endpoint.redacted_url!r})"

    async def load(self) -> None:
        """Create the HTTP client. Raises `ServiceError` if the vendor's API key is not set."""
        await self._endpoint.get_client()

    async def generate(self, request: Request) -> AsyncGenerator[str | ToolCall]:
        """Yield the text deltas for `request`, then its tool calls. An empty string reports progress.

        Raises:
            ServiceError: The request failed, or the response is malformed or incomplete.
        """
        body = build_chat_body(request, self.dialect, self._body_fields)
        parser = CompletionParser()
        async with self._endpoint.post(accept=_EVENT_STREAM_TYPE, json=body) as response:
            content_type = get_content_type(response)
            if _EVENT_STREAM_TYPE not in content_type:
                raise ServiceError(f"answered with {content_type}, not an event stream")
            async with aclosing(EventSource(response).aiter_sse()) as events:
                while event := await _read_event(events, has_finish_reason=parser.has_finish_reason):
                    if event.data.strip() == "[DONE]":
                        break
                    if event.data and event.event != "ping":
                        yield parser.parse_event(event.data)
                for tool_call in parser.finish(has_done_event=event is not None):
                    yield tool_call
                if self._endpoint.keep_alive:
                    await _drain_events(events)


async def _read_event(events: _EventStream, *, has_finish_reason: bool) -> ServerSentEvent | None:
    """After a finish reason, some servers send more tool calls, and others stall or disconnect."""
    if not has_finish_reason:
        return await anext(events, None)
    with suppress(TimeoutError, httpx.HTTPError):
        async with asyncio.timeout(_AFTER_FINISH_TIMEOUT_S):
            return await anext(events, None)
    return None


async def _drain_events(events: _EventStream) -> None:
    """A connection can be reused only if its response has been read in full."""
    with suppress(TimeoutError, httpx.HTTPError):
        async with asyncio.timeout(_DRAIN_TIMEOUT_S):
            async for _ in events:
                pass
