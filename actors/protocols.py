"""The interfaces that providers and transports implement. No class needs to inherit from them.

One provider object serves many sessions concurrently. To stop a stream, Cueline cancels the task that
iterates it. No method may block the event loop. All audio is mono, 16-bit, little-endian PCM.
"""

from collections.abc import AsyncIterator
from typing import Any, Protocol, runtime_checkable

from cueline.messages.audio import Speech, Transcript
from cueline.messages.chat import Request, ToolCall
from cueline.messages.turns import KeyPressed, TextTyped


class UnresponsiveSTTError(Exception):
    """An open STT stream returned no transcript for speech, even after a reconnect.

    The stream's transcripts may be iterated again after this error.
    """


class Transport(Protocol):
    """The audio connection to one caller.

    A transport may also have the optional methods `unplayed_ms`, `hang_up`, `transfer` and `show`.
    """

    def listen(self) -> AsyncIterator[bytes | TextTyped | KeyPressed]:
        """Yield the caller's input as it arrives: PCM audio at 16 kHz, typed text and DTMF keys.

        The iterator ends when the caller hangs up.
        """

    def play(self, speech: Speech) -> None:
        """Queue `speech` behind the audio that is already queued, and return immediately.

        Cueline passes audio at most 400 ms before it is due to play.
        """

    def clear(self) -> None:
        """Stop playout and discard all queued audio."""


@runtime_checkable
class SupportsPlayoutPosition(Protocol):
    """A transport that knows the client's playout position. For others, Cueline uses the clock."""

    def unplayed_ms(self) -> float:
        """Return the duration of the audio that was passed to `play` and has not played yet."""


@runtime_checkable
class SupportsHangUp(Protocol):
    """A transport whose connection stays open until it is closed explicitly."""

    async def hang_up(self) -> None:
        """Disconnect the caller."""


@runtime_checkable
class SupportsTransfer(Protocol):
    """A transport that can transfer the caller."""

    async def transfer(self, to: str) -> None:
        """Transfer the caller.

        Args:
            to: A phone number or a SIP URI.

        Raises:
            ToolError: The transfer failed and the caller is still connected. The LLM reads the message.
        """


@runtime_checkable
class SupportsSupersession(Protocol):
    """A transport whose input can end because a newer connection has resumed the session."""

    is_superseded: bool
    """True if `listen` ended for that reason, and not because the caller hung up."""


@runtime_checkable
class SupportsEvents(Protocol):
    """A transport whose client can display events, such as captions."""

    def show(self, event: Any) -> None:
        """Receive one `event` of the session. These are the events that `Session.events()` yields."""


class VADStream(Protocol):
    """Voice activity detection for one session."""

    async def is_speech(self, frame: bytes) -> bool:
        """Return whether `frame`, the next 20 ms or less of 16 kHz audio, contains speech.

        Add no delay or smoothing: Cueline applies its own.
        """


class VAD(Protocol):
    """A voice activity detector."""

    def open(self) -> VADStream:
        """Return a new stream for one session."""


class STTStream(Protocol):
    """Speech recognition for one session."""

    def push(self, frame: bytes, voiced: bool) -> None:
        """Accept the next audio frame, and return immediately.

        Args:
            frame: At most 20 ms of 16 kHz audio.
            voiced: Whether the VAD classified `frame` as speech.
        """

    def transcripts(self) -> AsyncIterator[Transcript]:
        """Yield interim and final transcripts until cancelled.

        If the iterator raises or ends, Cueline opens a new stream and resends the untranscribed audio.
        """


class STT(Protocol):
    """A speech-to-text provider."""

    def open(self) -> STTStream:
        """Return a new stream. Called at the start of a session, and again after a stream has failed."""


class LLM(Protocol):
    """A language model provider.

    It may have these optional members:

    - `patience_ms`: a minimum for its timeouts, for a model that is slow. `math.inf` disables them.
    - `context_tokens`: the size of its context window, to which Cueline limits the history.
    - `load()` and `prime(request)`: see `Loadable` and `Primable`.
    """

    def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        """Yield the response to `request`: text as it arrives, and each tool call once it is complete.

        An empty string signals progress, for example while a tool call is being generated. An exception,
        a timeout or an empty response fails the attempt, and Cueline retries or uses the next provider.
        """


class TTS(Protocol):
    """A text-to-speech provider.

    It may have these optional members:

    - `patience_ms`: a minimum for the timeout of each chunk. `math.inf` disables the timeout.
    - `voice`: identifies the voice in the cache of built-in phrases.
    - `load()`: see `Loadable`.
    """

    def synthesize(self, text: str) -> AsyncIterator[Speech]:
        """Yield the audio of `text`, which is one clause or sentence.

        An exception, a timeout or no audio fails the attempt. The retry gets the words that lack audio.
        """


class TurnModel(Protocol):
    """A model that predicts the end of the caller's turn."""

    async def finished(self, text: str, audio: bytes) -> float:
        """Return the probability, from 0 to 1, that the caller has finished speaking.

        Args:
            text: The transcript of the turn so far.
            audio: Up to the last 8 s of the caller's audio, at 16 kHz.
        """


@runtime_checkable
class Loadable(Protocol):
    """A provider with a slow initialization."""

    async def load(self) -> None:
        """Initialize the provider. It is awaited before every session, so repeated calls must be fast."""


@runtime_checkable
class Primable(Protocol):
    """An LLM with a prompt cache that can be prewarmed."""

    async def prime(self, request: Request) -> None:
        """Cache `request`, which is the prefix of later requests.

        It is awaited before a session starts, and runs again while text that the LLM did not write plays.
        """


class LiveKitPlugin(Protocol):
    """The structural type of a `livekit-plugins-*` object, for type checking without LiveKit installed."""

    @property
    def provider(self) -> str:
        """The name of the plugin's vendor."""
