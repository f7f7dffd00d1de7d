"""Identifies the caller in a LiveKit room, and tracks their presence and their microphone track."""

import asyncio

from cueline.extras import require_extra

with require_extra("livekit"):
    from livekit import rtc

_CALLER_KINDS = (
    rtc.ParticipantKind.PARTICIPANT_KIND_STANDARD,
    rtc.ParticipantKind.PARTICIPANT_KIND_SIP,
    rtc.ParticipantKind.PARTICIPANT_KIND_CONNECTOR,
)
# Any other reason may be a reconnection of the caller or of the agent. The SDK reports the agent's
# reconnection as a disconnect of every remote participant.
_PERMANENT_DISCONNECT_REASONS = (
    rtc.DisconnectReason.CLIENT_INITIATED,
    rtc.DisconnectReason.PARTICIPANT_REMOVED,
    rtc.DisconnectReason.ROOM_DELETED,
    rtc.DisconnectReason.ROOM_CLOSED,
    rtc.DisconnectReason.USER_UNAVAILABLE,
    rtc.DisconnectReason.USER_REJECTED,
    rtc.DisconnectReason.SIP_TRUNK_FAILURE,
)
# In order of preference. Screen share audio is never used.
_MICROPHONE_SOURCES = (rtc.TrackSource.SOURCE_MICROPHONE, rtc.TrackSource.SOURCE_UNKNOWN)


class CallerTracker:
    """The caller's state in `room`.

    Args:
        room: The connected room.
        identity: The caller's identity, or None to select the first eligible participant.
        rejoin_seconds: How long after a lost connection the call ends, unless the caller rejoins.
    """

    def __init__(self, room: rtc.Room, identity: str | None, rejoin_seconds: float) -> None:
        self._room = room
        self._rejoin_seconds = rejoin_seconds
        self._participant: rtc.RemoteParticipant | None = None
        self._rejoin_timer: asyncio.TimerHandle | None = None
        self.identity = identity
        self.call_id: str | None = None
        self.track: rtc.Track | None = None
        """The caller's microphone track, while it is subscribed and not muted."""
        self.track_sid = ""
        self.joined_event = asyncio.Event()
        self.ended_event = asyncio.Event()
        self.track_changed_event = asyncio.Event()

    def get_participant(self) -> rtc.RemoteParticipant | None:
        """Return the caller if present, never a participant who reused the identity after the call."""
        participant = self._room.remote_participants.get(self.identity or "")
        return participant if participant is self._participant else None

    def refresh_state(self) -> None:
        """Read the room's current state, so that the order of room events does not matter."""
        if not self._room.isconnected():  # the SDK does not always emit `disconnected` afterwards
            self.mark_ended()
            return
        if self.identity is None:
            self.identity = _find_caller_identity(self._room)
        participant = self._room.remote_participants.get(self.identity or "")
        if participant:
            self._record_presence(participant)
        self._update_track(_find_microphone(participant) if participant else None)

    def handle_reconnected(self) -> None:
        """Subscribe again, since a subscription that was requested during the reconnection is lost."""
        self.track_sid = ""
        self.refresh_state()

    def handle_participant_disconnected(self, participant: rtc.RemoteParticipant) -> None:
        """If `participant` is the caller, end the call or start the rejoin timer."""
        if participant.identity != self.identity:
            return
        self.track_sid = ""
        self.refresh_state()
        if participant.disconnect_reason in _PERMANENT_DISCONNECT_REASONS:
            self.mark_ended()
        else:
            self._cancel_rejoin_timer()
            self._rejoin_timer = asyncio.get_running_loop().call_later(self._rejoin_seconds, self.mark_ended)

    def mark_ended(self) -> None:
        """End the call locally. This does not remove the caller from the room."""
        self._cancel_rejoin_timer()
        self.ended_event.set()

    def _record_presence(self, participant: rtc.RemoteParticipant) -> None:
        if not self.ended_event.is_set():
            self._participant = participant
        self.call_id = self.call_id or _get_call_id(participant)
        self.joined_event.set()
        self._cancel_rejoin_timer()

    def _update_track(self, publication: rtc.RemoteTrackPublication | None) -> None:
        if publication:
            if publication.sid != self.track_sid and not publication.subscribed:
                publication.set_subscribed(True)  # the room's auto_subscribe may be off
            self.track_sid = publication.sid
        track = publication.track if publication and not publication.muted else None
        if track is not self.track:
            self.track = track
            self.track_changed_event.set()

    def _cancel_rejoin_timer(self) -> None:
        if self._rejoin_timer:
            self._rejoin_timer.cancel()


def is_sip_participant(participant: rtc.RemoteParticipant) -> bool:
    """Return whether `participant` is connected by phone."""
    return participant.kind == rtc.ParticipantKind.PARTICIPANT_KIND_SIP


def _find_caller_identity(room: rtc.Room) -> str | None:
    for participant in room.remote_participants.values():
        # An avatar joins as a standard participant, but publishes on an agent's behalf.
        is_avatar = "lk.publish_on_behalf" in participant.attributes
        if participant.kind in _CALLER_KINDS and not is_avatar:
            return participant.identity
    return None


def _get_call_id(participant: rtc.RemoteParticipant) -> str:
    """Use only IDs that the server assigns.

    Room names and identities are reused, and a non-SIP participant can set its own `sip.callID` attribute.
    """
    sip_call_id = participant.attributes.get("sip.callID") if is_sip_participant(participant) else None
    return sip_call_id or participant.sid


def _find_microphone(participant: rtc.RemoteParticipant) -> rtc.RemoteTrackPublication | None:
    """Return the newest microphone publication, or else the newest audio publication with no source."""
    publications = list(participant.track_publications.values())
    for source in _MICROPHONE_SOURCES:
        for publication in reversed(publications):
            if publication.kind == rtc.TrackKind.KIND_AUDIO and publication.source == source:
                return publication
    return None
