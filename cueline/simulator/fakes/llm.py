"""The LLM that responds according to a scenario's `[[model]]` rules."""

import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence

import msgspec

from cueline.actors.replies.chat_context import IN_PROGRESS_NOTE, INTERRUPTED_NOTE
from cueline.actors.tools.duplicates import IN_FLIGHT_REFUSAL_PREFIX
from cueline.actors.tools.result_text import DROPPED_PREFIX, INPUT_LOST, STEP_LIMIT_REACHED
from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import SessionRecord
from cueline.simulator.fakes.tool_calls import (
    build_retries,
    find_quote,
    get_messages_since_user,
    insert_quote,
)
from cueline.simulator.faults import FaultInjector, get_fault_delay_ms, get_output_limit, raise_or_stall
from cueline.simulator.scenario import Fault, ModelRule, ScriptedToolCall

_FIRST_TOKEN_LATENCY_MS = 300
_TOKEN_INTERVAL_MS = 20
_ENDLESS_CHUNK_INTERVAL_MS = 100
_DEFAULT_RULE = ModelRule(say="Go on.")
_NON_RESULT_PREFIXES = (
    IN_PROGRESS_NOTE,
    IN_FLIGHT_REFUSAL_PREFIX,
    DROPPED_PREFIX,
    STEP_LIMIT_REACHED,
    INPUT_LOST,
)
"""The prefixes of tool messages that do not report a completed tool call."""
_TOKEN_PATTERN = re.compile(r"\s*\S+")


class ScriptedLLM:
    """The LLM of one agent. Rules are matched against the request only, never against session state."""

    def __init__(
        self,
        clock: Clock,
        rules: Sequence[ModelRule],
        faults: FaultInjector,
        record: SessionRecord,
        agent_name: str,
    ) -> None:
        self._clock = clock
        self._faults = faults
        self._record = record
        self._rules = [rule for rule in rules if rule.if_agent in (None, agent_name)]

    async def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        """Stream the text and then the tool calls of the first rule that matches `request`."""
        rule = self._select_rule(request)
        fault = self._faults.inject_fault("llm")
        first_token_ms = self._clock.now() + get_fault_delay_ms(fault) + _FIRST_TOKEN_LATENCY_MS
        text = insert_sequence_number(rule.say, len(self._record.requests))
        tool_calls = self._build_tool_calls(rule, request)
        chunks: list[str | ToolCall] = [*_split_deltas(text, rule.delta_chars), *tool_calls]
        for index, chunk in enumerate(chunks[: get_output_limit(fault)]):
            await self._clock.sleep_until(first_token_ms + index * _TOKEN_INTERVAL_MS)
            yield chunk
        for chunk in itertools.cycle(_get_endless_chunks(fault, tool_calls, request)):
            await self._clock.sleep_until(max(self._clock.now() + _ENDLESS_CHUNK_INTERVAL_MS, first_token_ms))
            yield chunk
        await raise_or_stall(fault)

    def _select_rule(self, request: Request) -> ModelRule:
        for rule in self._rules:
            if _matches_request(rule, request):
                return ModelRule(say=rule.then or "") if _is_follow_up_due(rule, request) else rule
        return _DEFAULT_RULE

    def _build_tool_calls(self, rule: ModelRule, request: Request) -> list[ToolCall]:
        if rule.retry_refused:
            return build_retries(request.messages)
        tool_calls = [_encode_tool_call(scripted_call) for scripted_call in rule.call]
        quote = None if rule.quote is None else find_quote(rule.quote, request.messages)
        if quote is None:
            return tool_calls
        self._record.quoted_values.add(quote)
        return [insert_quote(tool_call, quote) for tool_call in tool_calls]


def insert_sequence_number(text: str, sequence_number: int) -> str:
    """Replace `{n}` in `text`, so that each reply or tool result is distinguishable from the others."""
    return text.replace("{n}", str(sequence_number))


def _split_deltas(text: str, delta_chars: int | None) -> list[str]:
    if delta_chars is None:
        return _TOKEN_PATTERN.findall(text)
    return [text[start : start + delta_chars] for start in range(0, len(text), delta_chars)]


def _get_endless_chunks(
    fault: Fault | None, tool_calls: Sequence[ToolCall], request: Request
) -> Sequence[str | ToolCall]:
    """Return the chunks that the stream repeats forever under `fault`; none if the stream makes progress."""
    match fault and fault.kind:
        case "whitespace":
            return ("\n", " ")
        case "punctuation":
            return (".", " -", "!")
        case "endless_calls":
            tool_name = request.tools[0].name if request.tools else "no_such_tool"
            return tool_calls or [ToolCall(tool_name, "{}")]
        case _:
            return ()


def _encode_tool_call(scripted_call: ScriptedToolCall) -> ToolCall:
    if isinstance(scripted_call.args, str):
        return ToolCall(scripted_call.tool, scripted_call.args)
    arguments = dict(scripted_call.args)
    if scripted_call.again:
        arguments["again"] = True
    return ToolCall(scripted_call.tool, msgspec.json.encode(arguments).decode())


def _matches_request(rule: ModelRule, request: Request) -> bool:
    has_forbidden_tool_calls = bool(rule.call) and not request.may_call and not rule.stubborn
    if has_forbidden_tool_calls and not _is_follow_up_due(rule, request):
        return False
    if rule.retry_refused and not (request.may_call and build_retries(request.messages)):
        return False
    return _matches_text_conditions(rule, request.messages) and _matches_tool_conditions(
        rule, request.messages
    )


def _matches_text_conditions(rule: ModelRule, messages: Sequence[ChatMessage]) -> bool:
    def get_contents_newest_first(role: str) -> Iterator[str]:
        return (message.content for message in reversed(messages) if message.role == role)

    return (
        _matches_any_text(rule.if_caller, itertools.islice(get_contents_newest_first("user"), 1))
        and _matches_any_text(rule.if_said, get_contents_newest_first("assistant"))
        and _matches_any_text(rule.if_instructed, get_contents_newest_first("system"))
        and _matches_any_text(rule.if_output, get_contents_newest_first("tool"))
        and (rule.quote is None or find_quote(rule.quote, messages) is not None)
    )


def _matches_tool_conditions(rule: ModelRule, messages: Sequence[ChatMessage]) -> bool:
    return (
        (rule.if_result is None or _has_result_since_user(rule.if_result, messages))
        and _matches_any_text(
            rule.if_running and IN_PROGRESS_NOTE, _get_tool_outputs(rule.if_running, messages)
        )
        and _matches_any_text(
            rule.if_untold and INTERRUPTED_NOTE, _get_tool_outputs(rule.if_untold, messages)
        )
        and (rule.if_outcome is None or _count_results(rule.if_outcome, messages) >= rule.count)
    )


def _matches_any_text(substring: str | None, texts: Iterable[str]) -> bool:
    """Return whether `substring` is None or occurs in one of `texts`, ignoring case."""
    return substring is None or any(substring.casefold() in text.casefold() for text in texts)


def _is_follow_up_due(rule: ModelRule, request: Request) -> bool:
    """Return whether `rule` has a `then` text and each of its tools has a result in this turn."""
    if rule.then is None:
        return False
    return all(_has_result_since_user(tool_call.tool, request.messages) for tool_call in rule.call)


def _has_result_since_user(tool_name: str, messages: Sequence[ChatMessage]) -> bool:
    return _count_results(tool_name, get_messages_since_user(messages)) > 0


def _count_results(tool_name: str, messages: Sequence[ChatMessage]) -> int:
    outputs = _get_tool_outputs(tool_name, messages)
    return len([output for output in outputs if not output.startswith(_NON_RESULT_PREFIXES)])


def _get_tool_outputs(tool_name: str | None, messages: Sequence[ChatMessage]) -> Iterator[str]:
    """Yield the content of each tool message for `tool_name`, or for any tool if it is None."""
    tool_names_by_id = {tool_call.id: tool_call.name for message in messages for tool_call in message.calls}
    for message in messages:
        if message.role == "tool" and tool_name in (None, tool_names_by_id.get(message.call_id)):
            yield message.escaped_content
