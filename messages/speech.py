"""Messages about the agent's speech. An utterance is one reply, one `say()` or one filler."""

from typing import Literal, Self

from cueline.messages.audio import Speech
from cueline.messages.base import Message

UtteranceKind = Literal["reply", "say", "filler"]
SpeechEndReason = Literal["finished", "cut", "failed"]
"""`failed` means that a failure prevented all of the utterance's own text. `cut` is any other early end."""


class Say(Message, frozen=True):
    """Queues fixed text. It needs no commit, since no tool result can make it stale."""

    utterance_id: str
    text: str
    audio: Speech | None = None
    """Prerecorded audio for `text`, which is played instead of calling the TTS."""
    interruptible: bool = True
    ignores_user_speech: bool = False
    """If true, playout may start while the caller is speaking."""


class SayFiller(Message, frozen=True):
    """Queues a filler, which plays only if no other utterance is ready."""

    utterance_id: str
    text: str


class ReplyText(Message, frozen=True):
    """A text delta of a reply. Empty `text` flushes the words that the tokenizer has buffered."""

    utterance_id: str
    text: str


class ReplyComplete(Message, frozen=True):
    """A reply has no more text. If the LLM `failed`, the error phrase is appended."""

    utterance_id: str
    failed: bool = False


class CancelUtterance(Message, frozen=True):
    """Removes an utterance from the queue, unless its playout has started."""

    utterance_id: str


class PlayoutOffered(Message, frozen=True):
    """A reply has its first audio, and can play as soon as it is committed."""

    utterance_id: str


class StartPlayout(Message, frozen=True):
    """Starts the playout of a reply that has been committed."""

    utterance_id: str


class StopAfterSentence(Message, frozen=True):
    """A playing reply has become stale, and must stop at the end of its current sentence."""

    utterance_id: str


class ReplyTruncated(Message, frozen=True):
    """A playing reply has been truncated to `text`."""

    utterance_id: str
    text: str


class TextTransformResult(Message, frozen=True):
    """The result of an agent's `shape` hook for one sentence."""

    text: str
    error_message: str | None = None
    """The error message, if the hook failed."""


class SynthesisStarted(Message, frozen=True):
    """A clause has been sent to the TTS."""

    utterance_id: str
    clause_id: int
    text: str


class AudioSynthesized(Message, frozen=True):
    """The TTS has produced an audio chunk for a clause."""

    utterance_id: str
    clause_id: int
    speech: Speech


class FirstAudioReady(Message, frozen=True):
    """A queued utterance has received its first audio."""

    utterance_id: str


class SynthesisEnded(Message, frozen=True):
    """The TTS stream of a clause has ended, or has failed."""

    utterance_id: str
    clause_id: int
    failed: bool = False


class PlayAudio(Message, frozen=True):
    """Appends audio to the sentence that the AudioOutput is playing."""

    speech: Speech
    interruptible: bool


class EndOfSentence(Message, frozen=True):
    """The AudioOutput has received all the audio of the current sentence."""

    is_last: bool
    """If true, no sentence follows, so the AudioOutput waits until the client has played this one."""
    failed: bool = False
    """If true, part of the utterance was lost, so it is incomplete even if this sentence plays in full."""


class SentencePlayed(Message, frozen=True):
    """A sentence has finished playing, or has been interrupted."""

    words: tuple[str, ...]
    """The words that have played."""
    is_complete: bool
    """False if the sentence was interrupted."""


class TransportLagDetected(Message, frozen=True):
    """Audio that had played according to the clock had not reached the caller."""


class PlaybackPaused(Message, frozen=True):
    """Playout has been paused because the caller may be speaking."""

    last_words: str
    """The last words before the pause, which the caller's microphone may echo."""


class PlayoutStateChanged(Message, frozen=True):
    """The agent's current speech, against which the TurnDetector classifies the caller's speech."""

    utterance_id: str | None = None
    """The ID of the playing utterance, or None if the agent is silent."""
    recent_text: str = ""
    """The current sentence and the clauses just before it."""
    is_question_open: bool = False
    """Whether the agent has asked a question that a "yes" would answer."""


class SpeechStarted(Message, frozen=True):
    """The playout of an utterance has started."""

    utterance: str
    """The ID of the utterance."""
    kind: UtteranceKind
    delay_ms: int | None = None
    """The time since the caller's last word.

    It is set on the first utterance and the first reply after a turn, unless a crash occurred in between.
    """


class SpeechProgressed(Message, frozen=True):
    """The next clause of an utterance is about to play. Use it for captions."""

    utterance: str
    """The ID of the utterance."""
    text: str
    """The utterance from its start to the end of that clause."""


class SpeechEnded(Message, frozen=True):
    """An utterance has finished, has been interrupted, or was dropped before it started."""

    utterance: str
    """The ID of the utterance."""
    kind: UtteranceKind
    heard: str
    """The text that has played. It is empty if the utterance never started."""
    ending: SpeechEndReason
    """`finished` after full playout, `failed` if a failure prevented all of its text, else `cut`."""

    @classmethod
    def for_dropped_say(cls, utterance_id: str) -> Self:
        """Return the event for a `say()` that was dropped before it started."""
        return cls(utterance=utterance_id, kind="say", heard="", ending="cut")
