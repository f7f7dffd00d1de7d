"""Converts what format version 1 stored to the current class and field names.

Class and field names are the tags in journals, in traces and in a scenario's `[[crash]]` tables. Every key in
the tables below is a version 1 name. A class or field that has no row has kept its name.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from cueline.messages.base import Message

type Fields = dict[str, Any]
"""A struct as decoded JSON. A message has its class name under the key `type`."""

TYPE_NAMES: dict[str, str | None] = {
    "Body": "ToolTaskSnapshot",
    "BodyCancelled": "ToolTaskCancelled",
    "BodyStarted": "ToolTaskStarted",
    "CallRecord": "ToolCallRecord",
    "CallsAdmitted": "ToolCallsAdmitted",
    "Checked": "ToolCallValidation",
    "Cleared": "AudioCleared",
    "Entered": "OnEnterCompleted",
    "Fill": "SayFiller",
    "FinishSentence": "StopAfterSentence",
    "FloorOffered": "PlayoutOffered",
    "Generated": "LlmTextGenerated",
    "Hearing": "TranscriptSnapshot",
    "HungUp": "TransportDisconnected",
    "Intended": "ToolIntentDeclared",
    "Keyed": "DtmfInputUpdated",
    "Leaving": "EndCallPendingChanged",
    "LineFellBehind": "TransportLagDetected",
    "OpenStretch": "SegmentSnapshot",
    "Opened": "SessionOpened",
    "OutcomeFound": "ToolResultRecovered",
    "Play": "PlayAudio",
    "Played": "SentencePlayed",
    "Prepared": "ContextPrepared",
    "ReadAhead": "RunSpeculativeReads",
    "ReadsDone": "SpeculativeReadsCompleted",
    "ReadsNeedCommit": "SpeculativeReadsNeedCommit",
    "Rebuilt": "ActorsRestarted",
    "Release": "StartPlayout",
    "Requested": "LlmRequestSent",
    "Role": "AgentConfig",
    "RoleChanged": "AgentConfigChanged",
    "Sent": "AudioSent",
    "Shaped": "TextTransformResult",
    "Shortened": "ReplyTruncated",
    "Situation": "AgentSpeechContext",
    "SoundReady": "FirstAudioReady",
    "Started": "ActorsStarted",
    "Synthesized": "AudioSynthesized",
    "Synthesizing": "SynthesisStarted",
    "ToolAskedReply": "ToolReplyRequested",
    "ToolSaid": "ToolSpeechRequested",
    "ToolWaits": "ToolInputWaitChanged",
    "TurnJudged": "EndOfTurnPredicted",
    "Unplayed": "UnplayedAudioMeasured",
    "VoiceStarted": "UserSpeechStarted",
    "VoiceStopped": "UserSpeechStopped",
    "VoiceSustained": "UserSpeechSustained",
    "Voicing": "PlayoutStateChanged",
    "WaitRequested": "EndpointingDelayRequested",
    "Waited": "LatencyBreakdown",
    "Withdraw": "CancelUtterance",
    "Woke": "TimerFired",
    "WordsKept": "UncommittedTranscriptSaved",
    "WritesSettled": "ToolCallsDrained",
}
"""The current name of each renamed class. None marks a removed message, which readers skip."""

FIELD_NAMES: dict[str, dict[str, str | None]] = {
    "AudioSummary": {"bytes": "byte_count"},
    "Body": {"run": "execution_id", "started_at": "started_at_ms", "waits": "is_awaiting_input"},
    "BodyCancelled": {"run": "execution_id"},
    "BodyStarted": {"run": "execution_id"},
    "CallRecord": {
        "exact_words": "verbatim_text",
        "repeats": "duplicate_arguments",
        "waits": "is_awaiting_input",
        "instructions": "reply_instructions",
    },
    "Checked": {
        "identity": "deduplication_key",
        "again": "has_again_flag",
        "problem": "validation_error",
        "read_back": "confirmation_prompt",
        "objection": "prompt_error",
    },
    "Closing": {"by": "deadline_ms"},
    "CommitGranted": {"draft": "draft_id", "version": "ledger_version", "admitted": "admitted_records"},
    "CommitQuery": {
        "draft": "draft_id",
        "version": "ledger_version",
        "turn": "turn_id",
        "has_words": "has_text",
        "takes_floor": "starts_playout",
        "calls": "tool_calls",
        "role": "config_number",
        "caller_said": "user_transcript",
        "forgotten": "evicted_tool_call_ids",
    },
    "CommitStale": {"draft": "draft_id"},
    "DraftStarted": {"draft": "draft_id"},
    "EndOfSentence": {"last": "is_last"},
    "Entered": {"role": "config_number"},
    "Fill": {"utterance": "utterance_id"},
    "FinishSentence": {"utterance": "utterance_id"},
    "FloorOffered": {"utterance": "utterance_id"},
    "Gates": {"speech": "allows_speech", "playback": "allows_playback", "writes": "allows_writes"},
    "Generated": {"draft": "draft_id"},
    "GenerationEnded": {"draft": "draft_id", "calls": "tool_calls"},
    "Header": {"kinds": "message_types"},
    "Hearing": {"stretches": "segments", "next_wait_ms": "next_delay_ms"},
    "Intended": {"call_id": "tool_call_id", "identity": "deduplication_key", "turn": "turn_id"},
    "IntentStored": {"call_id": "tool_call_id"},
    "Keyed": {"entry": "input_id", "done": "is_complete"},
    "Leaving": {"is_leaving": "is_pending"},
    "OpenStretch": {
        "final": "is_final",
        "situation": "context",
        "segment": "stt_segment",
        "turn": "turn_id",
        "followed": "has_later_interval",
        "undecided": "is_unclassified",
        "acknowledged_words": "acknowledged_word_count",
        "entry": "dtmf_input_id",
    },
    "Played": {"whole": "is_complete"},
    "Prepared": {"draft": "draft_id"},
    "ReadAhead": {"draft": "draft_id", "turn": "turn_id", "calls": "tool_calls"},
    "ReadsDone": {"draft": "draft_id"},
    "ReadsNeedCommit": {"draft": "draft_id"},
    "Release": {"utterance": "utterance_id"},
    "ReplyCommitted": {
        "draft": "draft_id",
        "has_words": "has_text",
        "tells": "reported_tool_call_ids",
        "recites": "verbatim_tool_call_ids",
        "reads": "read_steps",
    },
    "ReplyComplete": {"utterance": "utterance_id"},
    "ReplyRequested": {"continues": "continues_tool_loop"},
    "ReplyText": {"utterance": "utterance_id"},
    # The version 1 checksum covers the version 1 encoding of the request, so no replay can reproduce it.
    "RequestSummary": {"last": "last_messages", "messages": "message_count", "checksum": None},
    "Requested": {"draft": "draft_id"},
    "Role": {
        "specs": "tool_specs",
        "prepares": "has_prepare_hook",
        "primes": "supports_priming",
        "shapes": "has_shape_hook",
    },
    "RoleChanged": {"role": "config", "entering": "is_on_enter_running"},
    "Row": {"session": "session_id", "number": "sequence_number"},
    "Say": {"utterance": "utterance_id", "talks_over": "ignores_user_speech"},
    "Shaped": {"problem": "error_message"},
    "Shortened": {"utterance": "utterance_id"},
    "Situation": {
        "busy": "is_busy",
        "asking": "has_open_question",
        "keeps_acknowledgements": "stores_backchannels",
        "paused_on": "text_before_pause",
    },
    "SoundReady": {"utterance": "utterance_id"},
    "Started": {
        "role": "config",
        "actors": "actor_names",
        "stores_intents": "is_journal_durable",
        "bodies": "write_tasks",
        "abandoned": "abandoned_execution_ids",
        "hearing": "transcript_snapshot",
        "runs": "execution_count",
        "drafts": "draft_count",
    },
    "SynthesisEnded": {"utterance": "utterance_id", "clause": "clause_id"},
    "Synthesized": {"utterance": "utterance_id", "clause": "clause_id"},
    "Synthesizing": {"utterance": "utterance_id", "clause": "clause_id"},
    "TimerSet": {"due": "deadline_ms"},
    "ToolAskedReply": {"run": "execution_id"},
    "ToolEnded": {"run": "execution_id", "ending": "exit_status", "exact_words": "verbatim_text"},
    "ToolProgressed": {"run": "execution_id"},
    "ToolSaid": {"run": "execution_id"},
    "ToolStarted": {"run": "execution_id", "call": "tool_call", "draft": "draft_id"},
    "ToolWaits": {"run": "execution_id", "waits": "is_awaiting_input", "started_at": "started_at_ms"},
    "TurnJudged": {"pause": "pause_index", "finished": "is_finished"},
    "Unplayed": {"ms": "duration_ms"},
    "VoiceStarted": {"at": "timestamp_ms"},
    "VoiceStopped": {"at": "timestamp_ms"},
    "Voicing": {"utterance": "utterance_id", "asking": "is_question_open"},
    "WaitRequested": {"wait_ms": "delay_ms"},
    "Withdraw": {"utterance": "utterance_id"},
    "Woke": {"actor": "actor_name", "due": "deadline_ms"},
}
"""By class, the current name of each renamed field. None marks a removed field, which is dropped."""

SOURCE_NAMES: dict[str, str] = {}
"""The current name of each renamed source of trace lines."""

CONVERTERS: dict[str, Callable[[Fields], Message]] = {}
"""A function for each message whose change is more than a rename, in place of a row in `FIELD_NAMES`.

It receives the fields under their version 1 names, with nested structs already migrated, and returns the
current message. If that has another class, `TYPE_NAMES` names it too.
"""

# The rest of the tables describe version 1 itself, so they never change.
_TAGGED = "Message"
_NESTED_TYPES: dict[str, dict[str, str]] = {
    "AudioSummary": {"words": "Word"},
    "Body": {"ended": _TAGGED},
    "CallChanged": {"record": "CallRecord"},
    "CallRecord": {"call": "ToolCall"},
    "CallsAdmitted": {"records": "CallRecord"},
    "ChatMessage": {"calls": "ToolCall"},
    "CommitGranted": {"admitted": "CallRecord"},
    "CommitQuery": {"calls": "ToolCall"},
    "GenerationEnded": {"calls": "ToolCall"},
    "Hearing": {"stretches": "OpenStretch"},
    "Intended": {"tool": "ToolInfo"},
    "OpenStretch": {"situation": "Situation"},
    "Opened": {"history": "ChatMessage"},
    "OutcomeFound": {"record": "CallRecord"},
    "Play": {"speech": "AudioSummary"},
    "ReadAhead": {"calls": "ToolCall"},
    "ReadsDone": {"records": "CallRecord"},
    "ReplyCommitted": {"reads": "CallRecord"},
    "RequestSummary": {"last": "ChatMessage"},
    "Requested": {"request": "RequestSummary"},
    "Role": {"tools": "ToolInfo", "specs": "ToolSpec", "settings": "Settings"},
    "RoleChanged": {"role": "Role"},
    "Row": {"entry": _TAGGED},
    "Say": {"audio": "AudioSummary"},
    "Sent": {"speech": "AudioSummary"},
    "Settings": {"language": "Language"},
    "Started": {"role": "Role", "entries": _TAGGED, "bodies": "Body", "hearing": _TAGGED},
    "Synthesized": {"speech": "AudioSummary"},
    "ToolSaid": {"say": _TAGGED},
    "ToolStarted": {"call": "ToolCall"},
}
"""By class, the struct that a field holds, alone or in a container. A `_TAGGED` value names its own class."""
_MAPPING_FIELDS = {("Role", "tools"), ("Started", "bodies")}
"""The fields among those whose container is a mapping, with keys that are data and not field names."""


def migrate_type_name(type_name: str) -> str | None:
    """Return the current name of the version 1 class `type_name`, or None if it was removed."""
    return TYPE_NAMES.get(type_name, type_name)


def migrate_source(source: str) -> str:
    """Return the current name of the version 1 trace source `source`."""
    return SOURCE_NAMES.get(source, source)


def migrate_message(fields: Mapping[str, Any]) -> Fields | None:
    """Return a version 1 message in the current format, or None if its class was removed.

    Raises `msgspec.ValidationError` if `fields` has no `type`, or lacks a field that a converter needs.
    """
    old_name = msgspec.convert(fields.get("type"), str)
    new_name = migrate_type_name(old_name)
    if new_name is None:
        return None
    if old_name in CONVERTERS:
        return _convert_message(old_name, fields)
    return migrate_struct(old_name, fields) | {"type": new_name}


def migrate_struct(type_name: str, fields: Mapping[str, Any]) -> Fields:
    """Return `fields`, an instance of the version 1 class `type_name`, under the current field names."""
    new_names = FIELD_NAMES.get(type_name, {})
    migrated = {}
    for old_name, value in _migrate_nested_structs(type_name, fields).items():
        new_name = new_names.get(old_name, old_name)
        if new_name is not None:
            migrated[new_name] = value
    return migrated


def _convert_message(type_name: str, fields: Mapping[str, Any]) -> Fields:
    try:
        message = CONVERTERS[type_name](_migrate_nested_structs(type_name, fields))
    except (KeyError, TypeError) as error:
        raise msgspec.ValidationError(f"invalid version 1 message {type_name}: {error!r}") from None
    converted: Fields = msgspec.json.decode(msgspec.json.encode(message))
    return converted


def _migrate_nested_structs(type_name: str, fields: Mapping[str, Any]) -> Fields:
    migrated = dict(fields)
    for field_name, nested_type in _NESTED_TYPES.get(type_name, {}).items():
        value = fields.get(field_name)
        if (type_name, field_name) in _MAPPING_FIELDS and isinstance(value, dict):
            migrated[field_name] = {key: _migrate_value(nested_type, item) for key, item in value.items()}
        elif value is not None:
            migrated[field_name] = _migrate_value(nested_type, value)
    return migrated


def _migrate_value(type_name: str, value: object) -> object:
    """Migrate one struct, or lists of them. A malformed `value` is left for the decoder to reject."""
    if isinstance(value, list):
        return [_migrate_value(type_name, item) for item in value]
    if not isinstance(value, dict):
        return value
    if type_name == _TAGGED:
        return migrate_message(value)
    return migrate_struct(type_name, value)
