"""Fake STT, LLM and TTS providers that run without a scenario."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from cueline.messages.audio import Speech, Transcript, get_byte_offset
from cueline.messages.chat import Request, ToolCall

type Response = str | ToolCall | list[str | ToolCall]
"""The output of one LLM request: a single chunk, or a list of chunks that are yielded in order."""


def build_tool_call(tool_name: str, /, **arguments: Any) -> ToolCall:
    """Return a call of the tool `tool_name` with `arguments` encoded as JSON."""
    return ToolCall(tool_name, json.dumps(arguments))


class FakeSTT:
    """An STT that ignores audio and yields only the transcripts passed to `send_transcript`."""

    def __init__(self) -> None:
        self._transcript_queue = asyncio.Queue[Transcript]()

    def send_transcript(self, transcript: Transcript) -> None:
        """Queue `transcript` for the open stream, or for the next one to open."""
        self._transcript_queue.put_nowait(transcript)

    def open(self) -> Self:
        """Return this object, which is also the stream."""
        return self

    def push(self, frame: bytes, voiced: bool) -> None:
        """Discard `frame`."""

    async def transcripts(self) -> AsyncIterator[Transcript]:
        """Yield queued transcripts until cancelled."""
        while True:
            yield await self._transcript_queue.get()


class FakeLLM:
    """An LLM that returns the same response to every request. Override `get_response` to vary it.

    Args:
        response: The chunk, or list of chunks, to yield.
        latency_ms: The delay before the first chunk. With 0, `generate` never suspends.
        record_requests: Whether to append every request to `requests`.
    """

    def __init__(
        self, response: Response = "Go on.", *, latency_ms: int = 100, record_requests: bool = True
    ) -> None:
        self.requests: list[Request] = []
        self._response = response
        self._latency_ms = latency_ms
        self._should_record_requests = record_requests

    def get_response(self, request: Request) -> Response:
        """Return the response to `request`."""
        return self._response

    async def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        """Wait for `latency_ms`, then yield the chunks of `get_response(request)`."""
        if self._should_record_requests:
            self.requests.append(request)
        if self._latency_ms:
            await asyncio.sleep(self._latency_ms / 1000)
        response = self.get_response(request)
        chunks = response if isinstance(response, list) else [response]
        for chunk in chunks:
            yield chunk


class KeywordLLM(FakeLLM):
    """An LLM that selects its response by a substring of the last user or tool message.

    Args:
        responses: Maps a substring to a response. The first match applies, and `""` matches every message.
            Without a match, the response is "Go on."
    """

    def __init__(self, responses: dict[str, Response]) -> None:
        super().__init__()
        self.responses = responses

    def get_response(self, request: Request) -> Response:
        """Return the first entry of `responses` whose key occurs in the last user or tool message."""
        inputs = [message.content for message in request.messages if message.role in ("user", "tool")]
        last_input = inputs[-1] if inputs else ""
        for keyword, response in self.responses.items():
            if keyword in last_input:
                return response
        return super().get_response(request)


class CommandLLM(FakeLLM):
    """An LLM that calls the tool named by the first word of the user's message, even as a duplicate.

    It replies "That is settled." to a tool result, and "Go on." to anything else.

    Args:
        arguments_by_tool: The arguments to pass to each tool. `book` defaults to `{"day": "Tuesday"}`, and
            other tools to no arguments. A tool listed here is called even if the request does not offer it.
    """

    def __init__(self, **arguments_by_tool: Mapping[str, Any]) -> None:
        super().__init__()
        self._arguments_by_tool = {"book": {"day": "Tuesday"}, **arguments_by_tool}

    def get_response(self, request: Request) -> Response:
        """Return a tool call or a fixed reply, depending on the last non-system message."""
        messages = [message for message in request.messages if message.role != "system"]
        last_role = messages[-1].role if messages else None
        if last_role == "tool":
            return "That is settled."
        if last_role == "user" and request.may_call:
            tool_name = messages[-1].content.split()[0].strip(".")
            is_offered = any(tool.name == tool_name for tool in request.tools)
            if is_offered or tool_name in self._arguments_by_tool:
                return build_tool_call(tool_name, **self._arguments_by_tool.get(tool_name, {}))
        return super().get_response(request)


class UnresponsiveLLM:
    """An LLM whose requests never produce output."""

    async def generate(self, request: Request) -> AsyncIterator[str]:
        """Wait until cancelled."""
        yield await asyncio.Future[str]()


class FakeTTS:
    """A TTS that immediately yields one chunk of silence, without word times.

    Args:
        character_duration_ms: The duration of the audio per character of text.
        sample_rate: The sample rate of the audio, in Hz.
        record_texts: Whether to append every synthesized text to `texts`.
    """

    def __init__(
        self, *, character_duration_ms: int = 60, sample_rate: int = 22_050, record_texts: bool = True
    ) -> None:
        self.texts: list[str] = []
        self._character_duration_ms = character_duration_ms
        self._sample_rate = sample_rate
        self._should_record_texts = record_texts

    async def synthesize(self, text: str) -> AsyncIterator[Speech]:
        """Yield silence whose duration is proportional to the length of `text`."""
        if self._should_record_texts:
            self.texts.append(text)
        byte_count = get_byte_offset(len(text) * self._character_duration_ms, self._sample_rate)
        yield Speech(bytes(byte_count), self._sample_rate)
