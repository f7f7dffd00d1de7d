"""Derives from the transport's record alone which words were played, and when."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cueline.adapters.playout_recorder import TransportCall
from cueline.messages.audio import BYTES_PER_SAMPLE
from cueline.simulator.checker.analysis.markup import remove_tags
from cueline.simulator.checker.analysis.text import find_first_missing, tokenize
from cueline.simulator.checker.record import SessionRecord, Synthesis
from cueline.simulator.checker.tolerances import REAL_TIME_TIE, TIE

_ROUNDING_ERROR_MS = 0.5  # recorded times are rounded to milliseconds


@dataclass(eq=False, slots=True, kw_only=True)
class WordPlayout:
    """One playout of one word. `start_ms` and `end_ms` assume a transport with no lag."""

    text: str
    sent_ms: int
    start_ms: float
    end_ms: float
    actual_end_ms: float
    """When playout of the word really stopped, including the transport's lag."""
    is_complete: bool
    """Whether the word was played to its end."""
    is_lost_to_lag: bool
    """Whether the word would have been played to its end if the transport had not lagged."""
    is_lagged: bool
    synthesis: Synthesis | None
    index: int
    """The index of the word in `synthesis.words`."""
    cleared_ms: float
    """When the transport was next cleared, or the session ended."""

    @property
    def agent(self) -> str | None:
        """The name of the agent whose TTS synthesized the word, or None for recorded audio."""
        return self.synthesis.agent if self.synthesis else None

    @property
    def is_due_in_full(self) -> bool:
        """Whether a transport with no lag would have played the word to its end."""
        return self.is_complete or self.is_lost_to_lag

    @property
    def ends_synthesis(self) -> bool:
        """Whether this may be the last spoken word of its synthesis."""
        synthesis = self.synthesis
        if synthesis is None or synthesis.has_fault or self.index == len(synthesis.words) - 1:
            return True
        if synthesis.text == synthesis.source_text:
            return False
        total_count = count_spoken_tokens(synthesis, len(synthesis.words))
        return count_spoken_tokens(synthesis, self.index + 1) == total_count


def count_spoken_tokens(synthesis: Synthesis, word_count: int) -> int:
    """Count the tokens in the first `word_count` words, except those of tags that a `shape` hook added."""
    text = " ".join(synthesis.words[:word_count])
    if synthesis.text != synthesis.source_text:
        text = remove_tags(text, synthesis.source_text.__contains__)
    return len(tokenize(text))


def list_word_playouts(record: SessionRecord, end_ms: float = math.inf) -> list[WordPlayout]:
    """Return the playout of each word that was due to start before a clear or `end_ms`, in order."""
    words: list[WordPlayout] = []
    play_calls: list[TransportCall] = []
    for transport_call in record.transport_calls:
        if transport_call.speech:
            play_calls.append(transport_call)
        elif play_calls:
            words += _iter_word_playouts(play_calls, transport_call.timestamp_ms, record)
            play_calls = []
    return [*words, *_iter_word_playouts(play_calls, end_ms, record)]


def _iter_word_playouts(
    play_calls: Sequence[TransportCall], cleared_ms: float, record: SessionRecord
) -> Iterator[WordPlayout]:
    """A word may end in a later chunk, so each word is located by its offset in all the queued audio."""
    chunks = []
    total_ms = 0.0
    buffer_empty_ms = 0.0
    played_ms = 0.0
    expected_played_ms = 0.0
    for play_call in play_calls:
        assert play_call.speech
        duration_ms = play_call.speech.duration_ms
        due_ms = max(play_call.timestamp_ms, buffer_empty_ms)
        chunks.append((play_call, play_call.speech, due_ms, total_ms))
        played_ms += max(0, min(duration_ms, cleared_ms - play_call.playout_start_ms))
        expected_played_ms += max(0, min(duration_ms, cleared_ms - due_ms))
        total_ms += duration_ms
        buffer_empty_ms = due_ms + duration_ms
    tie = TIE if record.is_scripted else REAL_TIME_TIE
    margin_ms = tie.bound_ms - _ROUNDING_ERROR_MS
    audio_end_ms = math.inf if record.is_scripted else total_ms  # an estimated word time may exceed the audio
    for play_call, speech, due_ms, offset_ms in chunks:
        for word in speech.words:
            if due_ms + word.start_ms > cleared_ms + margin_ms:
                return
            synthesis, index = record.words_by_sample.get(speech.pcm[:BYTES_PER_SAMPLE], (None, 0))
            if synthesis and find_first_missing(word.text, synthesis.words[index]) is not None:
                synthesis = None  # the application supplied this audio
            end_offset_ms = offset_ms + word.end_ms
            is_complete = min(end_offset_ms, audio_end_ms) <= played_ms + margin_ms
            yield WordPlayout(
                text=word.text,
                sent_ms=play_call.timestamp_ms,
                start_ms=due_ms + word.start_ms,
                end_ms=min(due_ms + word.end_ms, cleared_ms),
                actual_end_ms=min(play_call.playout_start_ms + word.end_ms, cleared_ms),
                is_complete=is_complete,
                is_lost_to_lag=not is_complete and end_offset_ms <= expected_played_ms + margin_ms,
                is_lagged=play_call.playout_start_ms > due_ms or played_ms < expected_played_ms,
                synthesis=synthesis,
                index=index,
                cleared_ms=cleared_ms,
            )
