"""The transport to one participant of a LiveKit room."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from loguru import logger

from cueline.adapters.livekit.captions import CaptionPublisher, CaptionSource
from cueline.adapters.livekit.control import RoomControl
from cueline.adapters.livekit.participant import CallerTracker, is_sip_participant
from cueline.adapters.livekit.room_input import CHAT_TOPIC, RoomInput
from cueline.adapters.livekit.room_output import RoomOutput
from cueline.adapters.transfer_target import normalize_transfer_target
from cueline.events import Event
from cueline.extras import require_extra
from cueline.messages.audio import Speech
from cueline.messages.turns import KeyPressed, TextTyped
from cueline.tools.definition import ToolError

with require_extra("livekit"):
    from livekit import rtc
    from livekit.api import LiveKitAPI

_ROOM_STATE_EVENTS: tuple[rtc.room.EventTypes, ...] = (
    "connection_state_changed",
    "participant_connected",
    "track_published",
    "track_unpublished",
    "track_subscribed",
    "track_unsubscribed",
    "track_muted",
    "track_unmuted",
)
_IN_FLIGHT_AUDIO_SECONDS = 0.3
_CLEANUP_TIMEOUT_SECONDS = 2


class NoCallerError(Exception):
    """No caller subscribed to the agent's track in time, or the caller left before the session started."""


class LiveKitTransport:
    """A transport to one participant of a room. Use it as `async with LiveKitTransport(room) as transport:`.

    Entering waits until the caller has joined and the agent's audio track has a subscriber. Exiting
    unpublishes the track and leaves the room connected. An instance serves one session.

    Args:
        room: A connected room.
        caller: The caller's participant identity. Defaults to the first standard, SIP or connector
            participant that is not an avatar.
        wait_seconds: The timeout for entering.
        rejoin_seconds: How long a caller whose connection was lost has to rejoin.
        max_text_chars: The maximum length of a chat message. A longer one is rejected with a reply.
        api: The client that transfers and removes the caller. By default, one is created from the
            `LIVEKIT_*` environment variables.

    Raises:
        NoCallerError: On entering, if `wait_seconds` elapses or the caller leaves first.
        RuntimeError: On entering, if `room` is not connected or the transport was entered before.
    """

    def __init__(
        self,
        room: rtc.Room,
        *,
        caller: str | None = None,
        wait_seconds: float = 60,
        rejoin_seconds: float = 10,
        max_text_chars: int = 2000,
        api: LiveKitAPI | None = None,
    ) -> None:
        self._room = room
        self._wait_seconds = wait_seconds
        self._caller = CallerTracker(room, caller, rejoin_seconds)
        self._input = RoomInput(room, self._caller, max_text_chars)
        self._output: RoomOutput | None = None
        self._captions = CaptionPublisher(room, self._get_agent_source, self._get_caller_source)
        self._control = RoomControl(api)
        self._publication: rtc.LocalTrackPublication | None = None
        self._task_error: BaseException | None = None
        self._exit_stack = AsyncExitStack()
        self._was_entered = False
        self._is_caller_released = False
        """Whether the caller has been transferred, or is being or has been removed."""

    @property
    def caller(self) -> str | None:
        """The caller's participant identity, or None until it is known."""
        return self._caller.identity

    @property
    def call_id(self) -> str | None:
        """The call's ID, or None until the caller has joined. Every agent that joins gets the same ID."""
        return self._caller.call_id

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("a LiveKitTransport can be entered only once; create one for each session")
        if not self._room.isconnected():
            raise RuntimeError("room is not connected; await room.connect() before entering the transport")
        self._was_entered = True
        try:
            await self._open()
        except BaseException:
            await self._close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._drain_output()
        finally:
            await self._close()

    async def wait_for_hang_up(self) -> None:
        """Wait until the caller has left permanently, or the transport has ended the call."""
        await self._caller.ended_event.wait()

    async def listen(self) -> AsyncIterator[bytes | TextTyped | KeyPressed]:
        """Yield the caller's 16 kHz audio, chat messages and DTMF digits until the call ends.

        Raises:
            RuntimeError: The transport has not been entered.
        """
        if not self._was_entered:
            raise RuntimeError("use `async with LiveKitTransport(room) as transport:` before listen()")
        async for caller_input in self._input.iter_inputs():
            if isinstance(caller_input, TextTyped):
                self._captions.exclude_typed_text(caller_input.text)
            yield caller_input
        if self._task_error:
            raise self._task_error

    def play(self, speech: Speech) -> None:
        """Queue `speech` on the agent's audio track."""
        if self._output:
            self._output.play(speech)

    def clear(self) -> None:
        """Discard the audio that has not been sent."""
        if self._output:
            self._output.clear()

    def unplayed_ms(self) -> float:
        """Return the duration of the unsent audio. Sent audio cannot be cleared, so it counts as played."""
        return self._output.get_unsent_ms() if self._output else 0

    def show(self, event: Event) -> None:
        """Publish `event` to the room, if it changes a caption or the agent's state."""
        self._captions.handle_event(event)

    async def transfer(self, to: str) -> None:
        """Transfer a SIP caller to `to`, a phone number or a SIP URI. Returns when `to` has answered.

        Raises:
            ToolError: The transfer certainly failed. After any other exception, the result is unknown.
        """
        target = normalize_transfer_target(to)
        await self._drain_output()
        participant = self._caller.get_participant()
        if not participant:
            raise ToolError("the caller is not on the line")
        if not is_sip_participant(participant):
            raise ToolError("only a phone call can be transferred")
        try:
            await self._control.transfer_participant(self._room.name, participant.identity, target)
        except ToolError as error:
            if self._caller.get_participant():
                raise
            raise RuntimeError(
                "the caller left during a transfer that was reported to have failed"
            ) from error
        self._is_caller_released = True
        self._caller.mark_ended()

    async def hang_up(self) -> None:
        """Remove the caller from the room, which ends a phone call.

        Raises:
            RuntimeError: `api` is None and a `LIVEKIT_*` environment variable is missing.
        """
        if self._is_caller_released:
            return
        self._is_caller_released = True
        try:
            await self._drain_output()
            if participant := self._caller.get_participant():
                await self._control.remove_participant(self._room.name, participant.identity)
        except BaseException:
            self._is_caller_released = False
            raise
        finally:
            self._caller.mark_ended()

    async def _drain_output(self) -> None:
        """Wait for the last audio and captions. A client discards unplayed audio when the track ends."""
        if self._caller.ended_event.is_set():
            return
        await asyncio.sleep(_IN_FLIGHT_AUDIO_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._captions.drained_event.wait(), _CLEANUP_TIMEOUT_SECONDS)

    async def _open(self) -> None:
        self._register_room_handlers()
        self._caller.refresh_state()
        self._exit_stack.push_async_callback(self._unpublish_track)
        output = RoomOutput()
        self._output = output
        await self._wait_for_subscriber(output)
        self._start_task(output.run_send_loop())
        self._start_task(self._input.run_microphone_loop())
        self._start_task(self._captions.run_state_loop())
        self._start_task(self._captions.run_caption_loop())

    def _register_room_handlers(self) -> None:
        self._room.register_text_stream_handler(CHAT_TOPIC, self._input.handle_text_stream)
        self._exit_stack.callback(self._room.unregister_text_stream_handler, CHAT_TOPIC)
        for event_name in _ROOM_STATE_EVENTS:
            self._add_room_handler(event_name, self._caller.refresh_state)
        self._add_room_handler("participant_disconnected", self._caller.handle_participant_disconnected)
        self._add_room_handler("disconnected", self._caller.mark_ended)
        self._add_room_handler("sip_dtmf_received", self._input.handle_dtmf)
        self._add_room_handler("reconnected", self._caller.handle_reconnected)
        self._add_room_handler("reconnected", self._captions.resend_state)

    def _add_room_handler(self, event_name: rtc.room.EventTypes, handler: Callable[..., None]) -> None:
        self._room.on(event_name, handler)
        self._exit_stack.callback(self._room.off, event_name, handler)

    async def _wait_for_subscriber(self, output: RoomOutput) -> None:
        publish_task = self._start_task(self._publish_track(output))
        hang_up_task = self._start_task(self._input.close_on_hang_up())
        await asyncio.wait(
            (publish_task, hang_up_task), timeout=self._wait_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        if self._task_error:
            raise self._task_error
        if self._caller.ended_event.is_set():
            raise NoCallerError("the caller left, or the room closed, before the call began")
        if not publish_task.done():
            has_joined = self._caller.joined_event.is_set()
            missing_step = "subscribed to the agent's track" if has_joined else "joined"
            raise NoCallerError(f"no caller {missing_step} within {self._wait_seconds:g} s")

    async def _publish_track(self, output: RoomOutput) -> None:
        # LiveKit reports only a track's first subscriber, so publish only after the caller has joined.
        await self._caller.joined_event.wait()
        options = rtc.TrackPublishOptions(source=rtc.TrackSource.SOURCE_MICROPHONE)
        self._publication = await self._room.local_participant.publish_track(output.track, options)
        await self._publication.wait_for_subscription()

    async def _close(self) -> None:
        self._caller.mark_ended()
        await self._exit_stack.aclose()

    async def _unpublish_track(self) -> None:
        output = self._output
        self._output = None
        if output:
            await output.close()
        if self._publication and self._room.isconnected():
            try:
                async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
                    await self._room.local_participant.unpublish_track(self._publication.sid)
            except (TimeoutError, rtc.participant.UnpublishTrackError) as error:
                logger.debug("Failed to unpublish the agent's track: {!r}", error)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled on exit. If it raises, the call ends."""
        task = asyncio.create_task(coroutine)
        task.add_done_callback(self._end_call_if_failed)
        self._exit_stack.push_async_callback(asyncio.wait, [task], timeout=_CLEANUP_TIMEOUT_SECONDS)
        self._exit_stack.callback(task.cancel)
        return task

    def _end_call_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._task_error = self._task_error or task.exception()
            self._caller.mark_ended()

    def _get_agent_source(self) -> CaptionSource:
        track_sid = self._publication.sid if self._publication else ""
        return CaptionSource(self._room.local_participant.identity, track_sid)

    def _get_caller_source(self) -> CaptionSource:
        return CaptionSource(self._caller.identity or "", self._caller.track_sid)
