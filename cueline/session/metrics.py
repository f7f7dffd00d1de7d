"""Attributes each reply's delay to the stages that it waited for, so that the parts sum to the delay."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

from cueline.messages.base import Message
from cueline.messages.journal import ActorsStarted
from cueline.messages.replies import (
    DraftDropped,
    DraftStarted,
    GenerationEnded,
    LlmRequestSent,
    ReplyCommitted,
    ReplyRequested,
    ReplyTimed,
)
from cueline.messages.session import Gates, Interrupted
from cueline.messages.speech import FirstAudioReady, ReplyTruncated, SpeechStarted, SynthesisStarted
from cueline.messages.tools import CallChanged, RunSpeculativeReads, ToolCallRecord, ToolInputWaitChanged
from cueline.messages.turns import CallerWords, TurnCommitted
from cueline.runtime.dispatcher import Dispatcher
from cueline.trace.format import SESSION_SOURCE

_TrackedMessage = (
    CallerWords
    | TurnCommitted
    | Gates
    | DraftStarted
    | LlmRequestSent
    | GenerationEnded
    | RunSpeculativeReads
    | SynthesisStarted
    | FirstAudioReady
    | DraftDropped
    | ReplyCommitted
    | CallChanged
    | ToolInputWaitChanged
    | SpeechStarted
    | ReplyRequested
    | ReplyTruncated
    | Interrupted
    | ActorsStarted
)
_Stage = Literal["transcript", "dropped", "prepare", "llm", "tools", "tts", "turn_end", "floor"]
"""The name of a part in `ReplyTimed`, without its `_ms` suffix."""
_MAX_STAGE_CHANGES = 512


class LatencyBreakdown(Message, frozen=True):
    """The stages of a reply's delay in chronological order. It precedes `ReplyTimed`, only in the trace."""

    steps: tuple[tuple[str, int], ...]
    """The name and the duration in milliseconds of each stage."""


class _ReplyTrigger(NamedTuple):
    origin: Literal["turn", "outcome", "request"]
    time_ms: int


class _StageChange(NamedTuple):
    start_ms: int
    stage: _Stage


class LatencyTracker:
    """Listens to `dispatcher`, and passes a `ReplyTimed` to `report` as each reply starts to play."""

    def __init__(self, dispatcher: Dispatcher, report: Callable[[ReplyTimed], None]) -> None:
        self._dispatcher = dispatcher
        self._report_timing = report
        self._stage_changes: deque[_StageChange] = deque(maxlen=_MAX_STAGE_CHANGES)
        self._draft_id = ""
        self._draft_stage: _Stage | None = None
        self._draft_start_ms = 0
        self._draft_trigger = _ReplyTrigger("request", 0)
        self._pending_trigger: _ReplyTrigger | None = None
        self._in_flight_states: dict[str, str] = {}  # by tool call id
        self._gates = Gates()
        self._is_turn_open = False
        self._user_speech_end_ms: int | None = None  # of a turn that has had no reply
        self._crash_time_ms: int | None = None
        dispatcher.add_listener(_TrackedMessage, self._handle_message)

    def _handle_message(self, message: _TrackedMessage) -> None:
        now_ms = self._dispatcher.time_ms
        match message:
            case CallerWords():
                self._is_turn_open = True
                # Restarted actors date the open turn from the crash, but the caller has waited longer.
                if message.last_word_at != self._crash_time_ms or self._user_speech_end_ms is None:
                    self._user_speech_end_ms = message.last_word_at
            case Gates():
                self._gates = message
            case TurnCommitted():
                self._is_turn_open = False
            case DraftStarted(draft_id):
                self._start_draft(draft_id, now_ms)
            case LlmRequestSent():
                self._draft_stage = "llm"
            case GenerationEnded(draft_id, tool_calls):
                if tool_calls and draft_id == self._draft_id and self._draft_stage == "llm":
                    self._draft_stage = "turn_end"
            case RunSpeculativeReads() if self._draft_stage == "turn_end":
                self._draft_stage = "tools"
            case SynthesisStarted(utterance_id) if (
                utterance_id == self._draft_id and self._draft_stage != "floor"
            ):
                self._draft_stage = "tts"
            case FirstAudioReady(utterance_id) if utterance_id == self._draft_id:
                self._draft_stage = "floor"
            case DraftDropped():
                self._drop_draft()
            case ReplyCommitted():
                self._commit_draft()
            case CallChanged(record):
                self._track_tool_call(record, now_ms)
            case ToolInputWaitChanged(
                _, True
            ):  # the time that a tool waits for user input is not the agent's delay
                self._user_speech_end_ms = None
            case ReplyRequested() | ReplyTruncated():
                self._pending_trigger = self._pending_trigger or _ReplyTrigger("request", now_ms)
            case Interrupted() if now_ms != self._crash_time_ms:
                self._stage_changes.clear()
                self._clear_draft()
                self._pending_trigger = None
                self._user_speech_end_ms = None
            case ActorsStarted() if message.is_after_crash:
                self._drop_draft()
                self._gates = Gates()
                self._crash_time_ms = now_ms
            case SpeechStarted(utterance_id, "reply"):
                self._report_delay(utterance_id, now_ms)
        stage = self._get_current_stage()
        if not self._stage_changes or self._stage_changes[-1].stage != stage:
            self._stage_changes.append(_StageChange(now_ms, stage))

    def _start_draft(self, draft_id: str, now_ms: int) -> None:
        self._draft_id = draft_id
        self._draft_stage = "prepare"
        self._draft_start_ms = now_ms
        self._pending_trigger = self._pending_trigger or _ReplyTrigger("request", now_ms)
        self._draft_trigger = self._pending_trigger

    def _drop_draft(self) -> None:
        """Replace the stages of the current draft with a single one."""
        if self._draft_id:
            while self._stage_changes and self._stage_changes[-1].start_ms >= self._draft_start_ms:
                self._stage_changes.pop()
            # If the caller spoke after the draft started, no reply was possible before that transcript.
            speech_end_ms = self._user_speech_end_ms
            has_later_speech = speech_end_ms is not None and speech_end_ms > self._draft_start_ms
            stage: _Stage = "transcript" if has_later_speech else "dropped"
            self._stage_changes.append(_StageChange(self._draft_start_ms, stage))
        self._clear_draft()

    def _commit_draft(self) -> None:
        """A draft with no LLM request holds confirmed tool calls, so it only waited for the write gate."""
        if self._draft_stage == "prepare":
            self._stage_changes[-1] = self._stage_changes[-1]._replace(stage="turn_end")
        self._clear_draft()

    def _clear_draft(self) -> None:
        self._draft_id = ""
        self._draft_stage = None

    def _track_tool_call(self, record: ToolCallRecord, now_ms: int) -> None:
        if record.in_flight:
            self._in_flight_states[record.call.id] = record.state
            return
        self._in_flight_states.pop(record.call.id, None)
        if record.state != "dropped":
            self._pending_trigger = _ReplyTrigger("outcome", now_ms)

    def _get_current_stage(self) -> _Stage:
        if self._draft_stage == "floor" and not (self._gates.allows_speech and self._gates.allows_replies):
            return "turn_end"
        if self._draft_stage:
            return self._draft_stage
        if self._is_turn_open:
            return "transcript"
        if self._in_flight_states:
            can_progress = self._gates.allows_writes or "running" in self._in_flight_states.values()
            return "tools" if can_progress else "turn_end"
        return "floor"  # the previous reply is still being generated

    def _report_delay(self, utterance_id: str, now_ms: int) -> None:
        trigger = self._draft_trigger
        if self._user_speech_end_ms is not None:
            trigger = _ReplyTrigger("turn", self._user_speech_end_ms)
        steps = self._get_steps(trigger.time_ms, now_ms)
        parts = Counter[str]()
        for stage, duration_ms in steps:
            parts[f"{stage}_ms"] += duration_ms
        if tap := self._dispatcher.tap:
            tap(now_ms, SESSION_SOURCE, LatencyBreakdown(steps))
        self._report_timing(
            ReplyTimed(
                utterance=utterance_id, since=trigger.origin, delay_ms=now_ms - trigger.time_ms, **parts
            )
        )
        self._stage_changes.clear()
        self._user_speech_end_ms = None
        # A different pending trigger is a tool result that came with this reply, and starts the next delay.
        if self._pending_trigger is self._draft_trigger:
            self._pending_trigger = None

    def _get_steps(self, start_ms: int, end_ms: int) -> tuple[tuple[str, int], ...]:
        """Return the stages between the two times with their durations. Equal neighbours are merged."""
        changes = [_StageChange(start_ms, "transcript"), *self._stage_changes]
        boundaries_ms = [*(max(change.start_ms, start_ms) for change in changes), end_ms]
        steps: list[tuple[str, int]] = []
        for change, (stage_start_ms, stage_end_ms) in zip(changes, pairwise(boundaries_ms), strict=True):
            duration_ms = stage_end_ms - stage_start_ms
            if duration_ms <= 0:
                continue
            if steps and steps[-1][0] == change.stage:
                _, previous_duration_ms = steps.pop()
                duration_ms += previous_duration_ms
            steps.append((change.stage, duration_ms))
        return tuple(steps)
