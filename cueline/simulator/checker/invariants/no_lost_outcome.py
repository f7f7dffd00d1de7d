"""No lost outcome: each run with side effects ends in one accurate result, stored with its tool call."""

from collections import defaultdict
from collections.abc import Iterator

from cueline.messages.chat import ChatMessage
from cueline.messages.tool_status import ToolStatus
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline
from cueline.simulator.checker.analysis.text import replace_surrogates
from cueline.simulator.checker.analysis.tool_calls import RequestedToolCall, ToolCallKey, make_tool_call_key
from cueline.simulator.checker.documented_limits import (
    EVENT_RESULT_LIMIT_CHARS,
    MIN_RESULT_LIMIT_CHARS,
    RESULT_LIMIT_DIVISOR,
)
from cueline.simulator.checker.record import ObservedToolRun

_STOP_TOOL_NAME = "stop_tool"
_QUOTE_CHARS = 60


def check_no_lost_outcome(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `no lost outcome` guarantee."""
    yield from _check_result_sizes(analysis)
    yield from _check_read_statuses(analysis)
    close_deadline_ms = analysis.end_ms + analysis.settings.close_ms
    stop_requests = _index_stop_requests(analysis)
    for run, tool_call in analysis.tool_calls.by_run.items():
        description = _describe_run(run)
        is_cancelled_early = run.cancelled_ms is not None and analysis.usage.is_before(
            run.cancelled_ms, close_deadline_ms
        )
        if is_cancelled_early and not _was_stop_requested(run, tool_call, stop_requests):
            yield f"{description} was cancelled at {run.cancelled_ms} ms"
        stored_message = analysis.tool_calls.get_stored_message(tool_call)
        if stored_message is None:
            yield f"{description} has no result in the history"
            continue
        if not _matches_run(analysis, stored_message, run, close_deadline_ms, pending_status="unknown"):
            end_reason = run.ending or "never ended"
            yield f"{description} {end_reason}, but the history has {_describe_message(stored_message)}"
        yield from _check_requests(analysis, run, tool_call)


def _index_stop_requests(analysis: CallAnalysis) -> Timeline[RequestedToolCall]:
    batches = analysis.tool_calls.by_generation.values()
    stop_requests = (
        tool_call for batch in batches for tool_call in batch if tool_call.name == _STOP_TOOL_NAME
    )
    return Timeline(analysis.usage, stop_requests, lambda tool_call: tool_call.generation.end_ms)


def _was_stop_requested(
    run: ObservedToolRun, tool_call: RequestedToolCall, stop_requests: Timeline[RequestedToolCall]
) -> bool:
    assert run.cancelled_ms is not None
    return run.tool.cancellable and any(
        run.tool.name in stop_request.llm_output.arguments
        for stop_request in stop_requests.iter_between(tool_call.generation.end_ms, run.cancelled_ms)
    )


def _check_requests(
    analysis: CallAnalysis, run: ObservedToolRun, tool_call: RequestedToolCall
) -> Iterator[str]:
    versions = analysis.tool_calls.requests.iter_versions(tool_call.id, tool_call.generation.index + 1)
    for message, first_generation, last_generation in versions:
        if message is None or first_generation.start_ms < tool_call.admitted_ms:
            continue
        for time_ms in (first_generation.start_ms, last_generation.start_ms):
            if not _matches_run(analysis, message, run, time_ms, pending_status="running"):
                shown_result = _describe_message(message)
                yield f"the request at {time_ms} ms showed {_describe_run(run)} as {shown_result}"
                break


def _describe_run(run: ObservedToolRun) -> str:
    return f"the run of {run.tool.name} at {run.start} ms"


def _describe_message(message: ChatMessage) -> str:
    return f"{message.content[:_QUOTE_CHARS]!r} with the status {message.status!r}"


def _matches_run(
    analysis: CallAnalysis,
    message: ChatMessage,
    run: ObservedToolRun,
    time_ms: float,
    *,
    pending_status: ToolStatus,
) -> bool:
    """Return whether `message` describes the state of `run` at `time_ms`.

    `pending_status` is the expected status of a run that has neither ended nor timed out.
    """
    usage = analysis.usage
    if run.end is None or not usage.is_before(run.end, time_ms):
        is_pending = pending_status == "unknown" or not usage.is_before(run.deadline_ms, time_ms)
        if message.status == pending_status and is_pending:
            return True
        if message.status == "unknown" and not usage.is_before(time_ms, run.deadline_ms):
            return True
    if run.end is None or usage.is_before(time_ms, run.end):
        return False
    text = replace_surrogates(run.text or "")
    if pending_status == "running" and text not in message.content and _is_truncated(analysis, message):
        text = ""  # the history stores the whole result, but a request may have only a prefix
    match run.ending:
        case "returned":
            return message.status == "done" and message.content.startswith(text)
        case "declined":
            return message.status == "failed" and text in message.content
        case "cancelled" if run.tool.cancellable:
            return message.status in ("cancelled", "unknown")
        case _:
            return message.status == "unknown"


def _is_truncated(analysis: CallAnalysis, message: ChatMessage) -> bool:
    """Return whether `message` has a prefix of the stored result, and a marker with the full length."""
    result = analysis.tool_calls.stored_messages[message.call_id].content
    return message.content[:_QUOTE_CHARS] == result[:_QUOTE_CHARS] and str(len(result)) in message.content


def _check_result_sizes(analysis: CallAnalysis) -> Iterator[str]:
    max_chars = max(MIN_RESULT_LIMIT_CHARS, analysis.settings.context_chars // RESULT_LIMIT_DIVISOR)
    for tool_call_id, stored_message in analysis.tool_calls.stored_messages.items():
        if len(stored_message.content) <= max_chars:
            continue
        for message, generation, _ in analysis.tool_calls.requests.iter_versions(tool_call_id, 0):
            if message and message.content.startswith(stored_message.content[: max_chars + 1]):
                yield f"the request at {generation.start_ms} ms had over {max_chars} characters of one result"
    for tool_call in analysis.tool_calls.admitted:
        if any(len(change.output) > EVENT_RESULT_LIMIT_CHARS for _, change in tool_call.state_changes):
            yield f"an event had over {EVENT_RESULT_LIMIT_CHARS} characters of one result"


def _check_read_statuses(analysis: CallAnalysis) -> Iterator[str]:
    """A read's result may be reused, so its status must match any one run with the same arguments."""
    statuses_by_key = defaultdict[ToolCallKey, set[ToolStatus | None]](set)
    for run in analysis.record.runs:
        if run.tool.kind == "read":
            statuses = statuses_by_key[make_tool_call_key(run.tool.name, run.args)]
            if run.ending == "returned":
                statuses.add("done")
            if run.ending != "returned" or run.text is None or (run.end or 0) >= run.deadline_ms:
                statuses.add("failed")  # `text` is also None for a result that cannot be serialized
    for tool_call in analysis.tool_calls.admitted:
        message = analysis.tool_calls.get_stored_message(tool_call)
        is_read = tool_call.tool is not None and tool_call.tool.kind == "read"
        if message is None or not is_read or tool_call.arguments is None:
            continue
        if message.status in ("done", "failed") and message.status not in statuses_by_key[tool_call.key]:
            yield f"no run of {tool_call.name} matches the stored result {_describe_message(message)}"
