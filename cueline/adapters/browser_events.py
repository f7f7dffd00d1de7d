"""The allow-list of events and fields that a browser receives. Anything not listed stays on the server."""

from cueline import events
from cueline.messages.tools import ToolCallRecord

_PUBLIC_FIELDS: dict[type, tuple[str, ...]] = {
    events.CallerWords: ("turn", "text", "stage", "last_word_at"),
    events.TurnCommitted: ("turn", "text"),
    events.TurnAmended: ("turn", "text", "needs_new_reply"),
    events.Acknowledged: ("text",),
    events.KeyPressed: ("key",),
    events.Interrupted: ("epoch", "cause"),
    events.SpeechStarted: ("utterance", "kind", "delay_ms"),
    events.SpeechProgressed: ("utterance", "text"),
    events.SpeechEnded: ("utterance", "kind", "heard", "ending"),
    events.StateChanged: ("state", "tools_running"),
    events.ErrorOccurred: ("source",),
    events.Closed: ("reason",),
}


def get_public_message(event: events.Event) -> dict[str, object] | None:
    """Return the allow-listed fields of `event` as a message, or None if its type is not listed."""
    field_names = _PUBLIC_FIELDS.get(type(event))
    if field_names is None:
        return None
    return {"type": type(event).__name__, **{name: getattr(event, name) for name in field_names}}


def get_tool_message(event: events.Event, max_chars: int) -> dict[str, object] | None:
    """Return the message that `show_tools` adds for `event`, if any. Text is truncated to `max_chars`."""
    match event:
        case events.CallChanged(record):
            return _serialize_record(record, max_chars)
        case events.AgentChanged(name):  # a handoff's target is a tool result
            return {"type": "AgentChanged", "name": name}
        case _:
            return None


def _serialize_record(record: ToolCallRecord, max_chars: int) -> dict[str, object]:
    return {
        "type": "CallChanged",
        "id": record.call.id,
        "name": _truncate_text(record.call.name, max_chars),
        "arguments": _truncate_text(record.call.arguments, max_chars),
        "state": record.state,
        "output": _truncate_text(record.output, max_chars),
    }


def _truncate_text(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else f"{text[:max_chars]}… [truncated]"
