"""The TurnDetector actor."""

import asyncio
from typing import Literal, assert_never

from cueline.actors.dependencies import ActorDependencies
from cueline.actors.turns.endpointing import Endpointer
from cueline.actors.turns.turn_builder import TurnBuilder
from cueline.messages.agent import AgentConfig, AgentConfigChanged
from cueline.messages.audio import Transcript
from cueline.messages.journal import ActorsStarted
from cueline.messages.session import (
    Closing,
    EndCallPendingChanged,
    Gates,
    Interrupted,
    InterruptRequested,
    StateChanged,
)
from cueline.messages.speech import PlaybackPaused, PlayoutStateChanged, Say, SpeechStarted
from cueline.messages.turns import (
    CallerWords,
    DtmfInputUpdated,
    EndOfTurnPredicted,
    EndpointingDelayRequested,
    InputDiscarded,
    InputStallChanged,
    TextTyped,
    TranscriptionLost,
    TranscriptSnapshot,
    TurnCommitted,
    TurnStage,
    UserSpeechStarted,
    UserSpeechStopped,
    UserSpeechSustained,
)
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Dispatcher

AcceptedMessage = (
    UserSpeechStarted
    | UserSpeechSustained
    | UserSpeechStopped
    | InputStallChanged
    | Transcript
    | TranscriptionLost
    | EndOfTurnPredicted
    | TextTyped
    | DtmfInputUpdated
    | AgentConfigChanged
    | EndCallPendingChanged
    | EndpointingDelayRequested
    | TurnCommitted
    | StateChanged
    | PlayoutStateChanged
    | PlaybackPaused
    | SpeechStarted
    | InterruptRequested
    | ActorsStarted
    | Interrupted
    | Closing
)

_MIN_UNTRANSCRIBED_SPEECH_MS = 1000
"""An interval of this length that produces no text gets a request to repeat."""
_MAX_REPEAT_REQUESTS = 3
_MAX_INPUT_STALL_MS = 3000
"""Frames that stop in mid-voice may be a network stall, so a write waits this long for the rest."""


class TurnDetector(Actor[AcceptedMessage]):
    """Decides when the caller interrupts, when a turn ends, and which gates are open for the other actors."""

    def __init__(
        self, dispatcher: Dispatcher, dependencies: ActorDependencies, agent_config: AgentConfig
    ) -> None:
        super().__init__(dispatcher)
        self._settings = agent_config.settings
        self._predict_end_of_turn = dependencies.predict_end_of_turn
        self._endpointer = Endpointer(self._start_prediction if dependencies.predict_end_of_turn else None)
        self._turns = TurnBuilder(
            self._settings,
            self._endpointer,
            send=self.send,
            interrupt=self._broadcast_interruption,
            get_time_ms=self.now,
        )
        self._epoch = 0
        self._is_closed = False
        self._input_stall_timeout_ms = 0
        self._is_input_stalled = False
        self._error_phrase_count = 0
        self._error_phrase_turn_id = 0
        """The latest turn when `_error_phrase_count` was last reset."""
        self._sent_gates = Gates()
        self._sent_turn: CallerWords | None = None
        self._sent_snapshot = TranscriptSnapshot()

    def receive(self, message: AcceptedMessage) -> None:
        """Record the fact that `message` reports."""
        if self._is_closed:
            return
        turns = self._turns
        match message:
            case Transcript():
                turns.add_transcript(message)
            case UserSpeechStarted(start_ms):
                turns.start_voice(start_ms)
            case UserSpeechSustained():
                turns.sustain_voice()
            case UserSpeechStopped(end_ms, voiced_ms, is_input_gap):
                turns.stop_voice(end_ms, voiced_ms)
                self._input_stall_timeout_ms = end_ms + _MAX_INPUT_STALL_MS if is_input_gap else 0
            case InputStallChanged(is_stalled):
                self._is_input_stalled = is_stalled
                if not is_stalled:  # the delayed frames must reach the VAD first
                    self._input_stall_timeout_ms = self.now() + self._settings.write_wait_ms
            case StateChanged() | PlayoutStateChanged() | PlaybackPaused():
                turns.agent.apply_update(message, self.now())
            case SpeechStarted(kind=speech_kind):
                if speech_kind != "filler":
                    turns.settlement.record_agent_speech()
            case EndOfTurnPredicted(pause_index, is_finished):
                self._endpointer.record_prediction(pause_index, is_finished=is_finished)
            case TurnCommitted():
                turns.commit_turn()
            case TextTyped(text):
                turns.add_typed_text(text)
            case DtmfInputUpdated(input_id, text, is_complete):
                turns.add_dtmf_input(input_id, text, is_complete=is_complete)
            case AgentConfigChanged(agent_config):
                self._settings = agent_config.settings
                turns.apply_settings(agent_config.settings)
            case EndCallPendingChanged(is_pending):
                turns.is_end_call_pending = is_pending
            case EndpointingDelayRequested(delay_ms):
                turns.next_delay_ms = delay_ms
            case TranscriptionLost():
                turns.voice.is_stt_pending = False
                self._say_error_phrase(self._settings.language.trouble, max_count=1)
            case InterruptRequested():
                self._broadcast_interruption("application")
            case Interrupted():
                pass  # this actor's own broadcast, which never cancels the caller's input
            case ActorsStarted():
                self._epoch = message.epoch
                turns.restore_snapshot(message)
            case Closing():
                self._is_closed = True
                self._endpointer.cancel_prediction()
                turns.flush_unclassified()
            case _:
                assert_never(message)

    def advance(self) -> None:
        """Classify finished intervals, end the turn if it is due, and send whatever has changed."""
        if self._is_closed:
            self.schedule_timer()
            return
        now_ms = self.now()
        turns = self._turns
        voice = turns.voice
        classification_due_ms = turns.classification_due_ms
        if now_ms >= classification_due_ms:
            turns.classify_interval()
        settlement = turns.settlement.evaluate_input(turns.latest_turn, self._settings, now_ms)
        for _ in range(turns.settlement.coverage.take_noise_count()):
            self.send(InputDiscarded("", "noise"))
        self._send_snapshot()

        turn = turns.open_turn
        hold_until_ms = voice.hold_until_ms
        is_held = now_ms < hold_until_ms
        is_input_active = is_held or (turn is not None and turn.has_open_dtmf_input)
        turn_end_ms = None
        if turn and not (turn.has_ended or is_input_active):
            turn_end_ms = turns.last_word_at_ms + self._endpointer.choose_delay_ms(turn, self._settings)
            turn.has_ended = now_ms >= turn_end_ms
        self._send_open_turn(is_speaking=is_input_active or now_ms < voice.last_interim_due_ms)

        allows_speech = not (is_held or turns.has_unclassified_segment) and (turn is None or turn.has_ended)
        pauses_playback = is_held and voice.is_sustained and not turns.agent.is_input_noisy
        write_due_ms = max(turns.last_word_at_ms + self._settings.write_wait_ms, self._input_stall_timeout_ms)
        is_write_due = now_ms >= write_due_ms and not self._is_input_stalled
        gates = Gates(
            allows_speech=allows_speech,
            allows_playback=not pauses_playback,
            allows_writes=allows_speech and is_write_due and settlement.status == "settled",
            allows_replies=now_ms >= settlement.replies_allowed_at_ms,
            input_status=settlement.status,
        )
        if gates != self._sent_gates:
            self._sent_gates = gates
            self.send(gates)

        repeat_request_due_ms = self._request_repeat_if_due(now_ms)
        self.schedule_timer(
            hold_until_ms,
            classification_due_ms,
            turn_end_ms,
            write_due_ms,
            voice.last_interim_due_ms,
            settlement.replies_allowed_at_ms,
            settlement.next_change_ms,
            repeat_request_due_ms,
        )

    def _start_prediction(self, pause_index: int, turn_text: str) -> asyncio.Task[None]:
        assert self._predict_end_of_turn
        return self.spawn(self._predict_end_of_turn(pause_index, turn_text))

    def _request_repeat_if_due(self, now_ms: int) -> int | None:
        """Ask the caller to repeat a long interval that produced no text. Return when that is due, or
        None.
        """
        turns = self._turns
        voice = turns.voice
        if voice.is_voiced or voice.has_text or voice.voiced_ms < _MIN_UNTRANSCRIBED_SPEECH_MS:
            return None
        if turns.settlement.is_stt_busy(now_ms):
            return None
        due_ms = (
            voice.hold_until_ms if voice.has_final else voice.stopped_at_ms + self._settings.final_wait_ms
        )
        if now_ms >= due_ms:
            voice.voiced_ms = 0
            if not (turns.onset_context.is_busy or turns.get_agent_context().is_busy):
                self._say_error_phrase(self._settings.language.please_repeat, max_count=_MAX_REPEAT_REQUESTS)
        return due_ms

    def _say_error_phrase(self, phrase: str, *, max_count: int) -> None:
        """`max_count` applies between two turns, so that continuous noise cannot trigger it forever."""
        if self._error_phrase_turn_id != self._turns.latest_turn_id:
            self._error_phrase_turn_id = self._turns.latest_turn_id
            self._error_phrase_count = 0
        if self._error_phrase_count < max_count:
            self._error_phrase_count += 1
            self.send(Say(f"error-phrase-{self.now()}ms-{self._error_phrase_count}", phrase))

    def _send_open_turn(self, *, is_speaking: bool) -> None:
        turn = self._turns.open_turn
        if turn is None:
            return
        stage: TurnStage = "speaking" if is_speaking else "paused"
        if turn.has_ended:
            stage = "ended"
        message = CallerWords(
            turn=turn.id,
            text=turn.text,
            stage=stage,
            last_word_at=max(self._turns.last_word_at_ms, turn.typed_at_ms),
            final_text=turn.final_text,
        )
        if message != self._sent_turn:
            self._sent_turn = message
            self.send(message)

    def _send_snapshot(self) -> None:
        snapshot = self._turns.take_snapshot()
        if snapshot != self._sent_snapshot:
            self._sent_snapshot = snapshot
            self.send(snapshot)

    def _broadcast_interruption(self, cause: Literal["caller", "correction", "application"]) -> None:
        self._epoch += 1
        self.send(Interrupted(self._epoch, cause))
