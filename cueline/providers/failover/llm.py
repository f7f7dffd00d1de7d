"""Timeouts, retries and fallbacks for a session's LLM providers."""

import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from weakref import WeakValueDictionary

from loguru import logger
from msgspec.structs import replace

from cueline.actors.protocols import LLM
from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.messages.settings import Settings
from cueline.providers._output.filter import OutputFilter
from cueline.providers.capabilities import Capabilities, get_capabilities
from cueline.providers.failover.attempts import FailoverList, FailureTimes
from cueline.providers.failover.llm_progress import ProgressMonitor
from cueline.providers.failover.response_reader import ResponseReader
from cueline.providers.failover.timeouts import iterate_with_timeouts

CONTINUE_NOTE = "Your reply broke off. Go on from its last word, without repeating any of it."
TOOL_CALL_AS_TEXT_NOTE = (
    "You wrote a tool call as text, so it did not run and the caller did not hear it. "
    "Make the call through the tool-calling interface, or answer in plain words."
)
TOOL_CALL_NOT_ALLOWED_NOTE = (
    "You wrote a tool call as text, so it did not run and the caller did not hear it. "
    "No tool can be called now. Answer in plain words."
)

_llms_starting_in_reasoning: WeakValueDictionary[int, object] = WeakValueDictionary()
"""By `id`, the LLMs whose last response closed a reasoning block that their chat template had opened."""


class FallbackLLM:
    """An LLM that fails over between `providers`, and filters their output for speech."""

    def __init__(
        self, providers: Sequence[LLM], settings: Settings, failure_times: FailureTimes | None = None
    ) -> None:
        self._failover_list = FailoverList(providers, settings.attempts, failure_times)
        self._settings = settings

    async def prime(self, request: Request) -> None:
        """Prewarm the prompt cache of the preferred LLM, if it supports that. An error is only logged."""
        if prime := get_capabilities(self._failover_list.preferred).prime:
            try:
                await prime(request)
            except Exception as error:  # The next request is only slower.
                logger.warning("Priming failed: {!r}", error)

    async def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        """Yield the response's text as it arrives, and then its tool calls.

        Tool calls are yielded only after the stream has ended, so that a failure leaves no partial batch.

        Raises:
            ProviderError: Every attempt failed.
        """
        emitted_text = ""
        has_rejected_tool_call = False
        tool_names = tuple(tool.name for tool in request.tools)
        for attempt_number in itertools.count(1):
            llm = self._failover_list.preferred
            capabilities = get_capabilities(llm)
            provider = capabilities.provider
            starts_in_reasoning = id(provider) in _llms_starting_in_reasoning
            output_filter = OutputFilter(tool_names, starts_in_reasoning=starts_in_reasoning)
            attempt_request = _add_retry_notes(request, emitted_text, has_rejected_tool_call)
            try:
                reader = ResponseReader(output_filter, self._create_monitor(capabilities), emitted_text)
                async with aclosing(self._open_stream(llm, capabilities, attempt_request)) as items:
                    async for item in items:
                        text = reader.read_item(item)
                        if text is not None:
                            emitted_text += text
                            yield text
                if text := reader.finish():
                    emitted_text += text
                    yield text
                _record_reasoning_style(provider, starts_in_reasoning=output_filter.has_unopened_reasoning)
                if output_filter.has_tool_call and not reader.tool_calls:
                    raise ValueError("the response contained a tool call written as text, which was not run")
                has_speech = reader.has_speech or (bool(emitted_text) and not has_rejected_tool_call)
                if not (has_speech or (reader.tool_calls and request.may_call)):
                    raise ValueError("the response contained no speakable text and no permitted tool call")
            except BaseException as error:
                has_rejected_tool_call |= output_filter.has_tool_call
                await self._failover_list.handle_failure(llm, error, attempt_number)
            else:
                for tool_call in reader.tool_calls:
                    yield tool_call
                return
            finally:
                if output_filter.has_unopened_reasoning:  # Also record it if the response was cancelled.
                    _record_reasoning_style(provider, starts_in_reasoning=True)

    def _get_timeouts_ms(self, capabilities: Capabilities) -> tuple[float, float]:
        """Return the timeouts for the first item and for each later item."""
        return (
            max(self._settings.first_token_ms, capabilities.min_timeout_ms),
            max(self._settings.next_token_ms, capabilities.min_timeout_ms),
        )

    def _create_monitor(self, capabilities: Capabilities) -> ProgressMonitor:
        return ProgressMonitor(
            activity_timeout_ms=max(self._get_timeouts_ms(capabilities)),
            provider_timeout_ms=capabilities.min_timeout_ms,
        )

    def _open_stream(
        self, llm: LLM, capabilities: Capabilities, request: Request
    ) -> AsyncGenerator[str | ToolCall]:
        first_timeout_ms, next_timeout_ms = self._get_timeouts_ms(capabilities)
        return iterate_with_timeouts(
            functools.partial(llm.generate, request),
            first_timeout_ms=first_timeout_ms,
            next_timeout_ms=next_timeout_ms,
        )


def _add_retry_notes(request: Request, emitted_text: str, has_rejected_tool_call: bool) -> Request:
    messages = [ChatMessage("assistant", emitted_text)] if emitted_text else []
    notes = [CONTINUE_NOTE] if emitted_text else []
    if has_rejected_tool_call:
        notes.append(
            TOOL_CALL_AS_TEXT_NOTE if request.may_call and request.tools else TOOL_CALL_NOT_ALLOWED_NOTE
        )
    if not notes:
        return request
    return replace(request, messages=(*request.messages, *messages, ChatMessage("system", " ".join(notes))))


def _record_reasoning_style(provider: object, *, starts_in_reasoning: bool) -> None:
    if not starts_in_reasoning:
        _llms_starting_in_reasoning.pop(id(provider), None)
    elif id(provider) not in _llms_starting_in_reasoning:
        logger.warning(
            "{} closed a reasoning block that it did not open, so its responses are now buffered up to "
            "that tag. Enable the reasoning parser of its server.",
            type(provider).__name__,
        )
        with suppress(TypeError):  # The provider's class may not support weak references.
            _llms_starting_in_reasoning[id(provider)] = provider
