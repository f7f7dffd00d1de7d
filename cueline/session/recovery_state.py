"""Transient state that the journal does not hold but restarted actors need: open speech, on either side."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from cueline.actors.speech.tokenizer import split_sentences
from cueline.actors.text import has_words, join_words
from cueline.messages.base import Message
from cueline.messages.replies import DraftStarted
from cueline.messages.session import Closing, Interrupted, StateChanged
from cueline.messages.speech import (
    EndOfSentence,
    Say,
    SentencePlayed,
    SpeechEnded,
    SpeechEndReason,
    SpeechStarted,
)
from cueline.messages.tools import ToolSpeechRequested
from cueline.messages.turns import (
    Acknowledged,
    CallerWords,
    InputDiscarded,
    TranscriptSnapshot,
    TurnCommitted,
    UncommittedTranscriptSaved,
)
from cueline.runtime.dispatcher import Dispatcher

_RECENT_SAY_COUNT = 8
_Observed = (
    CallerWords
    | TranscriptSnapshot
    | TurnCommitted
    | DraftStarted
    | ToolSpeechRequested
    | Say
    | SpeechStarted
    | EndOfSentence
    | SentencePlayed
    | SpeechEnded
    | StateChanged
    | Interrupted
    | Closing
    | Acknowledged
    | InputDiscarded
)


@dataclass(slots=True)
class _Playout:
    started: SpeechStarted
    played_sentences: list[str] = field(default_factory=list)
    complete_sentence_count: int = 0
    is_on_last_sentence: bool = False
    is_complete: bool = False
    has_failed: bool = False

    @property
    def end_reason(self) -> SpeechEndReason:
        if self.has_failed:
            return "failed"
        return "finished" if self.is_complete else "cut"


class RecoveryState:
    """Listens to the actors' messages, which it receives even if the sender then crashes."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.transcript_snapshot = TranscriptSnapshot()
        self.last_transcribed_event: object = None
        """The outside event that last changed `transcript_snapshot`."""
        self.draft_count = 0
        self.is_agent_busy = False
        self.recent_say_ids: deque[str] = deque(maxlen=_RECENT_SAY_COUNT)
        self._open_turn: CallerWords | None = None
        self._unfinished_says: dict[str, Say | ToolSpeechRequested] = {}  # by utterance id
        self._interrupted_say_ids: set[str] = set()
        self._playout: _Playout | None = None
        self._is_closing = False
        self._are_segments_reported = False
        """Whether the TurnDetector has reported its unclassified segments, which it does on `Closing`."""
        dispatcher.add_listener(_Observed, self._observe_message)

    def pop_open_turn(self) -> UncommittedTranscriptSaved | None:
        """Return the journal entry that saves the uncommitted transcript, if there is one."""
        turn = self._open_turn
        self._open_turn = None
        return UncommittedTranscriptSaved(turn.turn, turn.text, turn.final_text) if turn else None

    def retain_unreported_segments(self) -> bool:
        """Keep only the segments that `Closing` has yet to report, and return whether there are any."""
        snapshot = self.transcript_snapshot
        segments = tuple(segment for segment in snapshot.segments if segment.is_unclassified)
        if self._are_segments_reported or not segments:
            return False
        self.transcript_snapshot = replace(snapshot, segments=segments)
        return True

    def pop_speech(
        self, abandoned_execution_ids: Collection[int], language_code: str
    ) -> tuple[list[SpeechEnded], list[Message]]:
        """Return the `SpeechEnded` of each utterance that is over, and the `say` requests to send again."""
        says = self._unfinished_says
        playout = self._playout
        self._unfinished_says = {}
        self._playout = None
        ended: list[SpeechEnded] = []
        pending: list[Message] = []
        if playout:
            utterance_id = playout.started.utterance
            played_text = join_words(playout.played_sentences)
            ended.append(SpeechEnded(utterance_id, playout.started.kind, played_text, playout.end_reason))
            say = says.pop(utterance_id, None)
            is_cut_by_crash = playout.end_reason == "cut" and utterance_id not in self._interrupted_say_ids
            if isinstance(say, Say) and is_cut_by_crash:
                pending += _get_remainder(say, playout.complete_sentence_count, language_code)
        for utterance_id, request in says.items():
            is_abandoned = (
                isinstance(request, ToolSpeechRequested) and request.execution_id in abandoned_execution_ids
            )
            if is_abandoned or utterance_id in self._interrupted_say_ids:
                ended.append(SpeechEnded.for_dropped_say(utterance_id))
            else:
                pending.append(request)
        return ended, pending

    def _observe_message(self, message: _Observed) -> None:
        playout = self._playout
        match message:
            case CallerWords():
                self._open_turn = message
            case TranscriptSnapshot():
                self.transcript_snapshot = message
                self.last_transcribed_event = self._dispatcher.current_event
            case StateChanged(state):
                self.is_agent_busy = state not in ("idle", "listening")
            case TurnCommitted():
                self._open_turn = None
                self.is_agent_busy = True
            case DraftStarted():
                self.draft_count += 1
            case EndOfSentence(is_last, has_failed) if playout:
                playout.is_on_last_sentence = is_last
                playout.has_failed = has_failed
            case SentencePlayed(words, is_complete) if playout:
                playout.played_sentences.append(join_words(words))
                if is_complete:
                    playout.complete_sentence_count += 1
                playout.is_complete = is_complete and playout.is_on_last_sentence
            case SpeechStarted():
                self.is_agent_busy = True  # a crash may precede the `StateChanged`
                self._playout = _Playout(message)
            case SpeechEnded(utterance_id):
                self._unfinished_says.pop(utterance_id, None)
                if playout and playout.started.utterance == utterance_id:
                    self._playout = None
            case Say(utterance_id) | ToolSpeechRequested(say=Say(utterance_id)):
                self._unfinished_says[utterance_id] = message
                self.recent_say_ids.append(utterance_id)
            case Closing():
                self._is_closing = True
            case Acknowledged() | InputDiscarded():
                self._are_segments_reported = self._is_closing
            case Interrupted():
                requests = self._unfinished_says.values()
                says = (request if isinstance(request, Say) else request.say for request in requests)
                self._interrupted_say_ids = {say.utterance_id for say in says if say.interruptible}


def _get_remainder(say: Say, played_sentence_count: int, language_code: str) -> list[Say]:
    """Return a `Say` for the unplayed sentences, if there are any. Prerecorded audio is repeated whole."""
    text = say.text if say.audio else _skip_sentences(say.text, played_sentence_count, language_code)
    if say.audio or has_words(text):
        return [replace(say, utterance_id=f"{say.utterance_id}-rest", text=text)]
    return []


def _skip_sentences(text: str, sentence_count: int, language_code: str) -> str:
    chunks = split_sentences(text, language_code)
    start_indexes = [0, *(index + 1 for index, chunk in enumerate(chunks) if chunk.ends_sentence)]
    start_index = start_indexes[min(sentence_count, len(start_indexes) - 1)]
    return join_words(chunk.text for chunk in chunks[start_index:])
