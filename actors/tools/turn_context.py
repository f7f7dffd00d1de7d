"""Relates running tool calls to the user's turns, for the decision whether a tool may end the session."""

from cueline.messages.base import Message
from cueline.messages.journal import ActorsRestarted, ActorsStarted, SessionOpened
from cueline.messages.replies import ReplyCommitted, ToolCallsAdmitted
from cueline.messages.session import Interrupted
from cueline.messages.speech import SpeechEnded, SpeechStarted
from cueline.messages.tools import CallChanged, ToolCallRecord
from cueline.messages.turns import TurnCommitted


class TurnContext:
    """Derives its state from journal entries alone, so that live and restored instances agree."""

    def __init__(self) -> None:
        self._committed_draft_id = ""
        self._last_reply_id = ""
        self._last_say_id = ""
        """The last `say()` that started since the last crash."""
        self._draft_ids: dict[str, str | None] = {}  # by the id of a tool call that has not started
        self._has_preamble: dict[str, bool] = {}  # by the id of a tool call that no interruption has followed
        self._awaiting_input_ids: set[str] = set()
        self._has_confirmation_prompt = False
        self._is_turn_answered = True
        self._is_turn_open = False
        self._expects_repeated_interruption = False
        """After a crash, the TurnDetector announces the open turn again."""

    @property
    def has_open_question(self) -> bool:
        """True if a tool awaits input, or no turn has followed a confirmation prompt."""
        return bool(self._awaiting_input_ids) or self._has_confirmation_prompt

    def is_superseded(self, tool_call_id: str, *, is_transfer: bool) -> bool:
        """Return whether a turn that followed the start of the tool call cancels its end-call request.

        Any turn cancels a hang-up. Only a turn that has not been answered cancels a transfer.
        """
        has_later_turn = tool_call_id not in self._has_preamble
        return has_later_turn and not (is_transfer and self._is_turn_answered)

    def has_preamble(self, tool_call_id: str) -> bool:
        """Return whether the reply that made the tool call had spoken text."""
        return self._has_preamble.get(tool_call_id, False)

    def is_cut_by_crash(self, ended: SpeechEnded) -> bool:
        """Return whether a crash cut the uninterruptible `say()`. A TTS failure midway also cuts one."""
        return ended.ending == "cut" and ended.utterance != self._last_say_id

    def record_interruption(self, interrupted: Interrupted) -> bool:
        """Return false if `interrupted` only repeats one from before a crash."""
        self._is_turn_open |= interrupted.cause == "caller"
        if self._expects_repeated_interruption:
            self._expects_repeated_interruption = False
            return False
        self._has_preamble.clear()
        self._is_turn_answered = False
        self._has_confirmation_prompt = False
        return True

    def record_message(self, message: Message) -> None:
        """Update the state from any message but `Interrupted`."""
        match message:
            case CallChanged(record):
                self._record_tool_call(record)
            case ReplyCommitted(draft_id):
                self._committed_draft_id = draft_id
            case ToolCallsAdmitted(records):
                for record in records:
                    if record.state == "queued":
                        self._draft_ids[record.call.id] = self._committed_draft_id
            case SpeechStarted(utterance_id, "reply"):
                self._last_reply_id = utterance_id
                self._is_turn_answered = True
            case SpeechStarted(utterance_id, "say"):
                self._last_say_id = utterance_id
            case TurnCommitted() | SessionOpened():
                self._is_turn_open = False
            case ActorsRestarted():  # an estimate, which `ActorsStarted` replaces for the latest crash
                self._expects_repeated_interruption = self._is_turn_open
                self._last_say_id = ""
            case ActorsStarted():
                turn_ids = (segment.turn_id or 0 for segment in message.transcript_snapshot.segments)
                self._expects_repeated_interruption = any(
                    turn_id > message.last_turn_id for turn_id in turn_ids
                )

    def _record_tool_call(self, record: ToolCallRecord) -> None:
        tool_call_id = record.call.id
        if record.state == "queued":
            self._draft_ids.setdefault(tool_call_id, None)
            return
        was_queued = tool_call_id in self._draft_ids
        draft_id = self._draft_ids.pop(tool_call_id, None)
        was_awaiting_input = tool_call_id in self._awaiting_input_ids
        self._awaiting_input_ids.discard(tool_call_id)
        if record.is_awaiting_input:
            self._awaiting_input_ids.add(tool_call_id)
        elif record.state == "running" and was_awaiting_input:
            self._has_preamble[tool_call_id] = False  # the turns since its start were its input
        elif record.state == "running" and was_queued:
            self._has_preamble[tool_call_id] = draft_id == self._last_reply_id
        elif record.state == "unconfirmed":
            self._has_confirmation_prompt = True
