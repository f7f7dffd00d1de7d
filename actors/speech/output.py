"""The AudioOutput: paces audio to the transport, and tracks which words have played."""

import math
from typing import assert_never

from cueline.actors.dependencies import ActorDependencies
from cueline.actors.speech.playout_buffer import PlayoutBuffer
from cueline.actors.text import join_words
from cueline.messages.agent import AgentConfig
from cueline.messages.session import Closing, Gates, Interrupted
from cueline.messages.speech import (
    EndOfSentence,
    PlayAudio,
    PlaybackPaused,
    SentencePlayed,
    TransportLagDetected,
)
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Dispatcher

AcceptedMessage = PlayAudio | EndOfSentence | Gates | Interrupted | Closing

_MAX_QUEUED_MS = 400
"""Enough audio to cover a busy event loop, but little for a transport that is slow to clear."""
_REFILL_THRESHOLD_MS = 200
_CHUNK_ALIGNMENT_MS = 100
"""A refill may be this much shorter in order to end at a chunk boundary, which avoids a copy."""
_MAX_TRANSPORT_LAG_MS = 2000
_POSITION_TOLERANCE_MS = 1
_ECHO_WORD_COUNT = 3


class AudioOutput(Actor[AcceptedMessage]):
    """Plays one sentence at a time, and pauses, resumes or stops it."""

    receives_first = True  # An interruption must clear the transport before the other actors handle it.

    def __init__(self, dispatcher: Dispatcher, dependencies: ActorDependencies, agent: AgentConfig) -> None:
        super().__init__(dispatcher)
        self._transport = dependencies.audio_sink
        self._buffer: PlayoutBuffer | None = None
        """The current sentence, or None between sentences."""
        self._sentence_end: EndOfSentence | None = None
        """Set once `_buffer` holds the whole sentence."""
        self._is_interruptible = True
        self._is_playback_allowed = True
        self._is_paused = False
        self._sent_ms = 0.0
        """The position in `_buffer` up to which audio has been sent to the transport."""
        self._transport_empty_at_ms = 0.0
        """When the sent audio will have played, according to the clock."""

    def receive(self, message: AcceptedMessage) -> None:
        """Buffer audio, or stop playout."""
        match message:
            case PlayAudio(chunk, is_interruptible):
                self._buffer = self._buffer or PlayoutBuffer()
                if not chunk.pcm and self._sent_ms >= self._buffer.length_ms:
                    self._transport.play(chunk)  # Word times for audio that has already been sent.
                self._buffer.append(chunk)
                self._is_interruptible = is_interruptible
            case EndOfSentence():
                self._buffer = self._buffer or PlayoutBuffer()
                self._sentence_end = message
            case Gates():
                self._is_playback_allowed = message.allows_playback
            case Interrupted():
                if self._is_interruptible:
                    self._stop_playout()
            case Closing():
                self._stop_playout()
            case _:
                assert_never(message)

    def advance(self) -> None:
        """Finish, pause or continue the current sentence."""
        buffer = self._buffer
        now_ms = self.now()
        if buffer is None:
            self.schedule_timer()
        elif self._sentence_end and self._sent_ms >= buffer.length_ms and now_ms >= self._get_end_ms(now_ms):
            if self._sentence_end.is_last and self._transport.unplayed_ms():
                self.send(TransportLagDetected())
            self._finish_sentence(SentencePlayed(buffer.get_started_words(math.inf), is_complete=True))
        elif self._is_interruptible and not self._is_playback_allowed:
            # A pause clears the transport, and only the current sentence can be sent again.
            if earlier_audio_ms := self._get_earlier_audio_ms():
                self._refill_transport(buffer, now_ms)
                self._schedule_next_advance(buffer, now_ms, now_ms + earlier_audio_ms)
            else:
                self._pause_playout(buffer)
        else:
            self._is_paused = False
            self._refill_transport(buffer, now_ms)
            self._schedule_next_advance(buffer, now_ms)

    def _get_earlier_audio_ms(self) -> int:
        """Return how much audio of earlier sentences a lagging transport has yet to play."""
        if self._is_paused:
            return 0
        earlier_audio_ms = self._transport.unplayed_ms() - self._sent_ms
        return math.ceil(earlier_audio_ms) if earlier_audio_ms > _POSITION_TOLERANCE_MS else 0

    def _get_position_ms(self) -> float:
        unplayed_ms = max(0, self._transport_empty_at_ms - self.now(), self._transport.unplayed_ms())
        return max(0, self._sent_ms - unplayed_ms)

    def _get_end_ms(self, now_ms: int) -> float:
        """Only the last sentence waits for the transport, or its latency would add a gap after each one."""
        clock_end_ms = self._transport_empty_at_ms
        if (
            self._sentence_end
            and self._sentence_end.is_last
            and (unplayed_ms := self._transport.unplayed_ms())
        ):
            return min(max(clock_end_ms, now_ms + unplayed_ms), clock_end_ms + _MAX_TRANSPORT_LAG_MS)
        return clock_end_ms

    def _refill_transport(self, buffer: PlayoutBuffer, now_ms: int) -> None:
        queued_ms = max(0, self._transport_empty_at_ms - now_ms)
        start_ms = self._sent_ms
        if queued_ms > _REFILL_THRESHOLD_MS or start_ms >= buffer.length_ms:
            return
        buffer.discard_played_audio(self._get_position_ms())
        end_ms = min(buffer.length_ms, start_ms + _MAX_QUEUED_MS - queued_ms)
        if end_ms < buffer.length_ms:
            chunk_start_ms = buffer.get_chunk_start(end_ms)
            if chunk_start_ms > end_ms - _CHUNK_ALIGNMENT_MS:
                end_ms = chunk_start_ms
        self._sent_ms = end_ms
        self._transport_empty_at_ms = now_ms + queued_ms + end_ms - start_ms
        for chunk in buffer.slice_audio(start_ms, end_ms):
            self._transport.play(chunk)

    def _schedule_next_advance(
        self, buffer: PlayoutBuffer, now_ms: int, pause_at_ms: int | None = None
    ) -> None:
        if self._sent_ms < buffer.length_ms:
            deadline_ms = math.ceil(self._transport_empty_at_ms - _REFILL_THRESHOLD_MS)
        else:
            deadline_ms = math.ceil(self._get_end_ms(now_ms))
        if self._sentence_end:  # The transport may have finished since `advance` queried it.
            deadline_ms = max(deadline_ms, now_ms + 1)
        self.schedule_timer(deadline_ms, pause_at_ms)

    def _pause_playout(self, buffer: PlayoutBuffer) -> None:
        """A transport cannot pause, so clear it and later resend from the start of the current word."""
        self.schedule_timer()
        if self._is_paused:
            return
        position_ms = self._get_position_ms()
        self._clear_transport()
        self._is_paused = True
        self._sent_ms = buffer.get_resume_position(position_ms)
        self._transport_empty_at_ms = 0
        self.send(PlaybackPaused(join_words(buffer.get_started_words(position_ms)[-_ECHO_WORD_COUNT:])))

    def _stop_playout(self) -> None:
        if self._buffer:
            position_ms = self._get_position_ms()
            try:
                self._clear_transport()
            finally:
                self._finish_sentence(
                    SentencePlayed(self._buffer.get_completed_words(position_ms), is_complete=False)
                )
        elif self._transport.unplayed_ms():  # The transport lags so much that the wait for it has ended.
            self._transport.clear()

    def _clear_transport(self) -> None:
        has_earlier_sentence = self._transport.unplayed_ms() > self._sent_ms + _POSITION_TOLERANCE_MS
        self._transport.clear()
        if has_earlier_sentence:
            self.send(TransportLagDetected())

    def _finish_sentence(self, played: SentencePlayed) -> None:
        self._buffer = None
        self._sentence_end = None
        self._is_paused = False
        self._sent_ms = 0
        self._transport_empty_at_ms = 0
        self.schedule_timer()
        self.send(played)
