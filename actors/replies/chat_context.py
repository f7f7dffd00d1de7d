"""Renders the history as chat messages, for an LLM request or for the application."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from cueline.actors.replies.history import AgentMessage, HistoryEntry, ToolCallBatch, UserMessage
from cueline.actors.truncation import get_shared_result_limit, truncate_result, truncate_tool_messages
from cueline.messages.chat import ChatMessage
from cueline.messages.tools import ToolCallRecord

# Notes are part of a tool result or a turn.
IN_PROGRESS_NOTE = "In progress: no result yet. Do not call it again, and do not say that it is done."
AWAITING_INPUT_NOTE = "It is waiting for an answer from the caller."
INTERRUPTED_NOTE = "[Your reply about this was cut off, so the caller may not have heard it.]"
TRUNCATED_NOTE = (
    "[You stopped your reply about this early. Tell only what your words here have not yet told.]"
)
UNREPORTED_NOTE = "[The caller has not been told this yet.]"
UNTRANSCRIBED_NOTE = "(speech that was not transcribed)"

# Instructions are sent as system messages.
CORRECTION_INSTRUCTION = (
    "The caller's last words were misheard and have been corrected. Answer them as they now stand."
)
REPORT_INSTRUCTION = "In this reply, also tell the caller the result that they have not been told yet."
CONTINUE_INSTRUCTION = "Carry on from here. Do not repeat what you have already said."
EVICTION_INSTRUCTION = "The call has been long, so some of its earlier part is left out here."
RECONNECTION_INSTRUCTION = (
    "The call was cut off and is now back. Say so briefly, and carry on where it left off."
)
NO_TOOL_CALLS_INSTRUCTION = (
    "Answer the caller in words now, from what you know. You cannot call a tool in this reply."
)


def render_request(
    prefix: Iterable[ChatMessage],
    entries: Sequence[HistoryEntry],
    instructions: Iterable[str],
    max_result_chars: int,
) -> tuple[ChatMessage, ...]:
    """Return the messages of a request: `prefix`, `entries` and one system message with `instructions`."""
    messages = render_history(prefix, entries, max_result_chars)
    instructions = [instruction for instruction in instructions if instruction]
    # Small models overlook a note on an earlier message, and answer only the last user message.
    earlier_entries = entries[: _find_last_user_index(entries)]
    if any(
        isinstance(entry, ToolCallBatch) and entry.status in ("due", "deferred") for entry in earlier_entries
    ):
        instructions.append(REPORT_INSTRUCTION)
    if not instructions and messages and messages[-1].role == "assistant":
        instructions.append(CONTINUE_INSTRUCTION)
    if instructions:
        messages.append(ChatMessage("system", "\n".join(instructions)))
    return tuple(messages)


def render_history(
    prefix: Iterable[ChatMessage], entries: Sequence[HistoryEntry], max_result_chars: int
) -> list[ChatMessage]:
    """Return `prefix` followed by `entries` as the LLM reads them."""
    messages = list(prefix)
    last_user_index = _find_last_user_index(entries)
    batches = (entry for entry in entries if isinstance(entry, ToolCallBatch))
    result_lengths = [len(record.output) for batch in batches for record in batch.records.values()]
    shared_limit = get_shared_result_limit(result_lengths, max_result_chars)
    for index, entry in enumerate(entries):
        append_entry(messages, entry, shared_limit, precedes_user_message=index < last_user_index)
    return messages


def append_entry(
    messages: list[ChatMessage],
    entry: HistoryEntry,
    max_result_chars: int,
    *,
    precedes_user_message: bool = False,
) -> None:
    """Render `entry` into `messages`. Fillers are omitted: they have no content, and an LLM imitates them."""
    if isinstance(entry, ChatMessage) and entry.role == "tool":
        messages += truncate_tool_messages([entry], max_result_chars)
    elif isinstance(entry, ToolCallBatch):
        results = []
        for record in entry.records.values():
            text = _render_result(
                record, entry, max_result_chars, precedes_user_message=precedes_user_message
            )
            hides_arguments = entry.hides_arguments and record.status == "not_run"
            results.append((_omit_arguments(record) if hides_arguments else record, text))
        _append_tool_calls(messages, results)
    elif isinstance(entry, UserMessage) and entry.hides_interim and entry.final_text is not None:
        messages.append(ChatMessage("user", f"{entry.final_text} {UNTRANSCRIBED_NOTE}".strip()))
    elif not (isinstance(entry, AgentMessage) and entry.kind == "filler"):
        _append_message(messages, entry)


def render_stored_history(entries: Iterable[HistoryEntry]) -> tuple[ChatMessage, ...]:
    """Return the history for the application: only speech that has ended and tool calls with a result."""
    messages: list[ChatMessage] = []
    for entry in entries:
        if isinstance(entry, ToolCallBatch):
            results = [(record, record.output) for record in entry.records.values() if not record.in_flight]
            _append_tool_calls(messages, results)
        elif not isinstance(entry, AgentMessage) or entry.has_ended:
            _append_message(messages, entry)
    return tuple(messages)


def _find_last_user_index(entries: Sequence[HistoryEntry]) -> int:
    for index in reversed(range(len(entries))):
        if isinstance(entries[index], UserMessage):
            return index
    return 0


def _omit_arguments(record: ToolCallRecord) -> ToolCallRecord:
    return replace(record, call=replace(record.call, arguments="{}"))


def _append_message(messages: list[ChatMessage], entry: ChatMessage | UserMessage | AgentMessage) -> None:
    if isinstance(entry, ChatMessage):
        messages.append(entry)
    elif text := entry.text.strip():
        messages.append(ChatMessage("user" if isinstance(entry, UserMessage) else "assistant", text))


def _append_tool_calls(messages: list[ChatMessage], results: list[tuple[ToolCallRecord, str]]) -> None:
    if not results:
        return
    preamble = ""
    if messages and messages[-1].role == "assistant":
        preamble = messages.pop().content
    messages.append(ChatMessage("assistant", preamble, calls=tuple(record.call for record, _ in results)))
    for record, text in results:
        messages.append(ChatMessage("tool", text, call_id=record.call.id, status=record.status))


def _render_result(
    record: ToolCallRecord, batch: ToolCallBatch, max_result_chars: int, *, precedes_user_message: bool
) -> str:
    output = truncate_result(record.output, max_result_chars)
    if record.in_flight:
        lines = [IN_PROGRESS_NOTE]
        if output:
            lines.append(f"Progress: {output}")
        if record.is_awaiting_input:
            lines.append(AWAITING_INPUT_NOTE)
    else:
        lines = [output]
    if batch.status != "reported":
        lines += (
            f"[A further call with {arguments} was NOT run, since this one was under way. If the caller wants"
            ' both, make it once this one has ended, with "again": true.]'
            for arguments in record.duplicate_arguments
        )
    if batch.status == "interrupted":
        lines.append(INTERRUPTED_NOTE)
    elif batch.status == "truncated":
        lines.append(TRUNCATED_NOTE)
    elif batch.is_unreported and precedes_user_message:
        lines.append(UNREPORTED_NOTE)
    return "\n".join(lines)
