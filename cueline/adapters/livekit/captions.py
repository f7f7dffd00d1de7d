"""Publishes the agent's state and both sides' transcripts in the format that LiveKit's front-ends read."""

import asyncio
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from loguru import logger

from cueline import events
from cueline.actors.text import has_words
from cueline.extras import require_extra

with require_extra("livekit"):
    from livekit import rtc

_LIVEKIT_STATE_BY_AGENT_STATE = {"idle": "listening", "working": "thinking"}
_MAX_UNSENT_CAPTIONS = 64
_MAX_TYPED_TEXTS = 64
_RANDOM_ID_CHARS = 8
# Awaiting each acknowledgement keeps states in order. The SDK can miss one, and then waits for seconds.
_STATE_ACK_TIMEOUT_SECONDS = 0.3


class CaptionSource(NamedTuple):
    """The participant and audio track that a caption transcribes. `track_sid` is empty without a track."""

    identity: str
    track_sid: str


class _Caption(NamedTuple):
    source: CaptionSource
    text: str
    is_final: bool


class CaptionPublisher:
    """Converts session events to captions and agent state, and publishes them to `room`.

    Each caption contains the full text of its segment, so it replaces any earlier one, sent or unsent.
    """

    def __init__(
        self,
        room: rtc.Room,
        get_agent_source: Callable[[], CaptionSource],
        get_caller_source: Callable[[], CaptionSource],
    ) -> None:
        self._room = room
        self._get_agent_source = get_agent_source
        self._get_caller_source = get_caller_source
        self._segment_id_prefix = f"SG_{_generate_random_id()}_"
        self._state = "listening"
        self._unsent_captions: dict[str, _Caption] = {}
        self._interim_texts: dict[str, str] = {}
        self._typed_texts: deque[str] = deque(maxlen=_MAX_TYPED_TEXTS)
        self._state_changed = asyncio.Event()
        self._captions_changed = asyncio.Event()
        self.drained_event = asyncio.Event()
        """Set while every caption has been sent."""
        self.drained_event.set()

    def handle_event(self, event: events.Event) -> None:
        """Queue the caption or state update for `event`, if it has one."""
        match event:
            case events.StateChanged(state):
                self._set_state(_LIVEKIT_STATE_BY_AGENT_STATE.get(state, state))
            case events.Closed():
                self._set_state("idle")
            case events.SpeechProgressed(utterance_id, text):
                self._queue_caption(utterance_id, self._get_agent_source(), text, is_final=False)
            case events.SpeechEnded(utterance_id, heard=played_text):
                self._queue_caption(utterance_id, self._get_agent_source(), played_text, is_final=True)
            case events.CallerWords(turn_id, text):
                self._queue_turn_caption(turn_id, text, is_final=False)
            case events.TurnCommitted(turn_id, text) | events.TurnAmended(turn_id, text):
                self._queue_turn_caption(turn_id, text, is_final=True)
                uncommitted_texts = (typed_text for typed_text in self._typed_texts if typed_text not in text)
                self._typed_texts = deque(uncommitted_texts, maxlen=_MAX_TYPED_TEXTS)
            case events.Acknowledged(text):
                self._queue_caption(_generate_random_id(), self._get_caller_source(), text, is_final=True)

    def exclude_typed_text(self, text: str) -> None:
        """Omit `text` from the caller's captions, since a front-end already displays its user's chat."""
        if has_words(text):
            self._typed_texts.append(text.strip())

    def resend_state(self) -> None:
        """Publish the current state again, as is needed after a reconnection."""
        self._state_changed.set()

    async def run_state_loop(self) -> None:
        """Publish the agent's state now and after each change, until cancelled."""
        self._state_changed.set()
        while True:
            await self._state_changed.wait()
            self._state_changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_STATE_ACK_TIMEOUT_SECONDS):
                    attributes = {"lk.agent.state": self._state}
                    await self._await_logging_errors(self._room.local_participant.set_attributes(attributes))

    async def run_caption_loop(self) -> None:
        """Publish the queued captions, oldest first, until cancelled."""
        while True:
            await self._captions_changed.wait()
            self._captions_changed.clear()
            while self._unsent_captions:
                segment_key = next(iter(self._unsent_captions))
                caption = self._unsent_captions.pop(segment_key)
                await self._await_logging_errors(self._publish_caption(segment_key, caption))
            self.drained_event.set()

    def _set_state(self, state: str) -> None:
        if state != self._state:
            self._state = state
            self._state_changed.set()

    def _queue_turn_caption(self, turn_id: int, text: str, *, is_final: bool) -> None:
        for typed_text in self._typed_texts:
            text = text.replace(typed_text, "", 1)
        spoken_text = " ".join(text.split())
        self._queue_caption(f"turn-{turn_id}", self._get_caller_source(), spoken_text, is_final=is_final)

    def _queue_caption(self, segment_key: str, source: CaptionSource, text: str, *, is_final: bool) -> None:
        previous_text = self._interim_texts.pop(segment_key, "")
        if text and not is_final:
            self._interim_texts[segment_key] = text
        if text != previous_text or (text and is_final):
            self._unsent_captions[segment_key] = _Caption(source, text, is_final)
            if len(self._unsent_captions) > _MAX_UNSENT_CAPTIONS:
                oldest_key = next(iter(self._unsent_captions))
                del self._unsent_captions[oldest_key]
            self.drained_event.clear()
            self._captions_changed.set()

    async def _publish_caption(self, segment_key: str, caption: _Caption) -> None:
        segment_id = self._segment_id_prefix + segment_key
        source = caption.source
        local_participant = self._room.local_participant
        attributes = {
            "lk.segment_id": segment_id,
            "lk.transcription_final": "true" if caption.is_final else "false",
        }
        if source.track_sid:
            attributes["lk.transcribed_track_id"] = source.track_sid
        writer = await local_participant.stream_text(
            topic="lk.transcription", attributes=attributes, sender_identity=source.identity
        )
        try:
            await writer.write(caption.text)
        finally:
            await writer.aclose()
        if source.track_sid:
            # Older clients emit their transcription event from this packet. Newer ones ignore it.
            segment = rtc.TranscriptionSegment(
                id=segment_id,
                text=caption.text,
                start_time=0,
                end_time=0,
                language="",
                final=caption.is_final,
            )
            transcription = rtc.Transcription(source.identity, source.track_sid, [segment])
            await local_participant.publish_transcription(transcription)

    async def _await_logging_errors(self, operation: Awaitable[None]) -> None:
        """A failure to publish a caption or a state must not end the session."""
        try:
            await operation
        except Exception as error:
            if self._room.isconnected():
                logger.warning("Failed to publish a caption or the agent's state to LiveKit: {}", error)


def _generate_random_id() -> str:
    return uuid.uuid4().hex[:_RANDOM_ID_CHARS]
