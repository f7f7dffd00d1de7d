"""Groups the STT's transcripts by utterance, and distinguishes resent finals from new speech."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from cueline.messages.turns import InputDiscarded
from cueline.simulator.checker.analysis.intervals import Intervals, Span, Timeline, index_spans
from cueline.simulator.checker.analysis.text import Tokens, tokenize
from cueline.simulator.checker.documented_limits import (
    MAX_FINAL_DELAY_MS,
    MAX_QUIET_ANSWER_WORDS,
    MIN_SPEECH_MS,
    MUTE_TIMEOUT_MS,
)
from cueline.simulator.checker.record import SessionRecord, TranscriptEvent, UserSpeechInterval
from cueline.simulator.checker.tolerances import (
    AMBIGUOUS_COPY,
    AMBIGUOUS_REPETITION,
    INPUT_STALL,
    MERGED_UTTERANCES,
    UNNUMBERED_FINAL,
    UNNUMBERED_TRANSCRIPT,
    VAD_LATENCY,
    ToleranceUsage,
)


@dataclass(frozen=True, slots=True)
class RequiredInterruption:
    """User input that can be neither a backchannel nor an echo, and so must interrupt the agent."""

    time_ms: float
    text: str
    speech: UserSpeechInterval | None
    """None for typed text and DTMF input."""
    starts_utterance: bool
    """Whether `text` is the first transcript of its utterance, as opposed to a revision."""


@dataclass(eq=False, slots=True)
class UserUtterance:
    """One utterance or noise, with the transcripts that the STT delivered for it."""

    speech: UserSpeechInterval
    burst_start_ms: int
    """The start of the audio that it is part of, counting gaps up to `resume_wait_ms` as audio."""
    transcripts: list[TranscriptEvent] = field(default_factory=list)
    """The non-empty transcripts, up to and including the first final."""
    final: TranscriptEvent | None = None
    """The first final transcript, whose text may be empty."""
    interruptions: list[RequiredInterruption] = field(default_factory=list)
    is_delayed: bool = False
    """Whether an input stall delayed its audio, so that the runtime cannot know its real timing."""

    @property
    def final_ms(self) -> float:
        """When the final transcript arrived, or infinity if it never did."""
        return self.final.time_ms if self.final else math.inf

    def get_first_time(self, text: str) -> int:
        """Return when `text` first arrived. It must have the tokens of one of `transcripts`."""
        tokens = tokenize(text)
        return next(
            transcript.time_ms for transcript in self.transcripts if tokenize(transcript.text) == tokens
        )


class TranscriptIndex:
    """The user's utterances in one session, and their transcripts up to `end_ms`."""

    def __init__(self, record: SessionRecord, usage: ToleranceUsage, end_ms: float) -> None:
        self._record = record
        self._usage = usage
        self._input_stalls = index_spans(
            (fault.start_ms, fault.end_ms) for fault in record.get_faults("input")
        )
        self._speech_intervals = Timeline(usage, record.speech_intervals, lambda speech: speech.start_ms)
        finals = (transcript for transcript in record.transcripts if transcript.is_final)
        self._finals = Timeline(usage, finals, lambda final: final.time_ms)
        self._first_final_times = {final.speech: final.time_ms for final in reversed(self._finals.items)}
        self._duplicate_event_counts = Counter(
            (time_ms, tokenize(event.text))
            for time_ms, event in record.events
            if isinstance(event, InputDiscarded) and event.reason == "duplicate"
        )
        outages = (fault for fault in record.faults if fault.component in ("stt", "input"))
        self._outages = index_spans((fault.start_ms, fault.end_ms) for fault in outages)
        self.utterances = {utterance.speech: utterance for utterance in self._iter_utterances()}
        """Each utterance, by its speech interval."""
        self.duplicates: list[TranscriptEvent] = []
        """Finals that only repeat earlier finals."""
        self.timeline = Timeline(
            usage, self._assign_transcripts(end_ms), lambda transcript: transcript.time_ms
        )
        """Every non-empty transcript, except for `duplicates`."""

    def get_utterance(self, transcript: TranscriptEvent) -> UserUtterance:
        """Return the utterance that `transcript` belongs to."""
        return self.utterances[transcript.speech]

    def list_transcribed_utterances(self) -> list[UserUtterance]:
        """Return the utterances that have a non-empty transcript."""
        return [utterance for utterance in self.utterances.values() if utterance.transcripts]

    def get_audio_end(self, speech: UserSpeechInterval) -> float:
        """Return when the end of `speech` is detectable: after any input stall, and any mute timeout."""
        end_ms = _get_end_with_mute_timeout(speech)
        stalls = self._input_stalls.iter_overlapping(speech.start_ms, end_ms + MIN_SPEECH_MS)
        return max((end_ms, *(stall_end_ms for _, stall_end_ms in stalls)))

    @cached_property
    def final_waits(self) -> Intervals[Span]:
        """When a write or a hang-up is allowed to be waiting for a final transcript."""
        timeout_ms = self._record.settings.transcript_timeout_ms
        interims = (transcript for transcript in self.timeline if not transcript.is_final)
        spans: list[Span] = [(interim.time_ms, interim.time_ms + timeout_ms) for interim in interims]
        spans += (
            (speech.start_ms, self.get_audio_end(speech) + timeout_ms)
            for speech in self._record.speech_intervals
        )
        # A crash restarts the timeout.
        spans += ((crash.start_ms, crash.start_ms + timeout_ms) for crash in self._record.get_faults("actor"))
        return index_spans(spans)

    def may_join_earlier_utterance(self, transcript: TranscriptEvent) -> bool:
        """Return whether `transcript` has no segment number, and may continue an utterance with no final."""
        if transcript.has_segment_number:
            return False
        start_ms = transcript.time_ms - UNNUMBERED_TRANSCRIPT.bound_ms
        for earlier in self.timeline.iter_between(start_ms, transcript.time_ms):
            is_open = self.get_utterance(earlier).final_ms >= transcript.time_ms
            if earlier.speech is not transcript.speech and is_open and not earlier.is_final:
                return self._usage.allow(UNNUMBERED_TRANSCRIPT, transcript.time_ms - earlier.time_ms)
        return False

    def may_be_split(self, utterance: UserUtterance) -> bool:
        """Return whether `utterance` may be stored as two utterances.

        With no segment numbers, a transcript that follows other audio or another final resembles new speech.
        """
        first = utterance.transcripts[0]
        last = utterance.transcripts[-1]
        has_other_audio = self._speech_intervals.get_time_after(utterance.speech.start_ms) <= last.time_ms
        finals = self._finals.iter_between(first.time_ms, last.time_ms)
        has_other_final = any(final.speech is not last.speech for final in finals)
        if last.has_segment_number or not (has_other_audio or has_other_final or utterance.is_delayed):
            return False
        outage_end_times = (
            end_ms for _, end_ms in self._outages.iter_overlapping(first.time_ms, last.time_ms)
        )
        due_ms = max((first.time_ms, self.get_audio_end(last.speech), *outage_end_times))
        return self._usage.allow(UNNUMBERED_FINAL, last.time_ms - due_ms)

    def _iter_utterances(self) -> Iterator[UserUtterance]:
        max_gap_ms = self._record.settings.resume_wait_ms + VAD_LATENCY.bound_ms
        burst_start_ms = 0
        burst_end_ms = -math.inf
        for speech in self._speech_intervals:
            if speech.start_ms > burst_end_ms + max_gap_ms:
                burst_start_ms = speech.start_ms
            burst_end_ms = max(burst_end_ms, _get_end_with_mute_timeout(speech))
            stalls = self._input_stalls.iter_overlapping(
                speech.start_ms - INPUT_STALL.bound_ms, speech.end_ms + MIN_SPEECH_MS
            )
            is_delayed = any(self._usage.allow(INPUT_STALL, speech.start_ms - end_ms) for _, end_ms in stalls)
            yield UserUtterance(speech, burst_start_ms, is_delayed=is_delayed)

    def _assign_transcripts(self, end_ms: float) -> Iterator[TranscriptEvent]:
        """Add each transcript to its utterance or to `duplicates`, and yield the non-empty new ones."""
        final_texts: set[Tokens] = set()
        for transcript in self._record.transcripts:
            if transcript.time_ms > end_ms:
                return
            utterance = self.get_utterance(transcript)
            if self._is_ambiguous_repetition(transcript):
                utterance.final = transcript
                self._add_duplicate(transcript)
                continue
            if self._is_duplicate(transcript, final_texts):
                if self._has_duplicate_event(transcript) or not self._may_be_new_speech(transcript):
                    self._add_duplicate(transcript)
                    continue
                speech = UserSpeechInterval(transcript.time_ms, transcript.time_ms, transcript.text)
                transcript = replace(transcript, speech=speech)
                utterance = UserUtterance(speech, transcript.time_ms)
                self.utterances[speech] = utterance
            if tokenize(transcript.text):
                if utterance.final is None or not utterance.transcripts:
                    utterance.transcripts.append(transcript)
                yield transcript
            if transcript.is_final and utterance.final is None:
                utterance.final = transcript
                final_texts.add(tokenize(transcript.text))

    def _is_ambiguous_repetition(self, transcript: TranscriptEvent) -> bool:
        """Return whether `transcript` is real speech, reported as a duplicate while finals were irregular."""
        utterance = self.get_utterance(transcript)
        is_first_transcript = utterance.final is None and not utterance.transcripts
        if transcript.is_resent or not (transcript.is_final and is_first_transcript):
            return False
        if not self._has_duplicate_event(transcript):
            return False
        if self._get_irregularity_age_ms(transcript) > AMBIGUOUS_COPY.bound_ms:
            return False
        start_ms = transcript.time_ms - AMBIGUOUS_REPETITION.bound_ms
        tokens = tokenize(transcript.text)
        originals = (
            final
            for final in self._finals.iter_between(start_ms, transcript.time_ms)
            if self.get_utterance(final).final is final and tokenize(final.text) == tokens
        )
        return any(
            self._usage.allow(AMBIGUOUS_REPETITION, transcript.time_ms - final.time_ms) for final in originals
        )

    def _has_duplicate_event(self, final: TranscriptEvent) -> bool:
        return self._duplicate_event_counts[final.time_ms, tokenize(final.text)] > 0

    def _add_duplicate(self, final: TranscriptEvent) -> None:
        """Each `InputDiscarded` event accounts for only one final."""
        self._duplicate_event_counts[final.time_ms, tokenize(final.text)] -= 1
        self.duplicates.append(final)

    def _is_duplicate(self, transcript: TranscriptEvent, final_texts: set[Tokens]) -> bool:
        """Return whether `transcript` repeats earlier finals, and has no audio and no interim of its own."""
        utterance = self.get_utterance(transcript)
        if not transcript.is_final or (utterance.transcripts and utterance.final is None):
            return False
        if transcript.is_resent:
            return all(self.utterances[speech].final for speech in transcript.resent_intervals)
        if transcript.speech.end_ms > transcript.speech.start_ms:
            return False
        return tokenize(transcript.text) in final_texts and self._has_duplicate_event(transcript)

    def _may_be_new_speech(self, duplicate: TranscriptEvent) -> bool:
        original = self.utterances[duplicate.resent_intervals[-1]]
        is_late = duplicate.time_ms - original.final_ms > self._record.settings.transcript_timeout_ms
        if is_late and len(tokenize(duplicate.text)) <= MAX_QUIET_ANSWER_WORDS:
            return True
        return self._usage.allow(AMBIGUOUS_COPY, self._get_irregularity_age_ms(duplicate))

    def _get_irregularity_age_ms(self, final: TranscriptEvent) -> float:
        """Return the time from the last outage, late or missing final, or merged utterance to `final`."""
        start_ms = final.time_ms - AMBIGUOUS_COPY.bound_ms
        outages = self._outages.iter_overlapping(start_ms, final.time_ms)
        irregularity_times = [min(final.time_ms, end_ms) for _, end_ms in outages]
        next_start_ms = math.inf
        for speech in self._speech_intervals.iter_backward(final.time_ms):
            if speech.end_ms < start_ms:
                break
            final_ms = self._first_final_times.get(speech, math.inf)
            is_late = final_ms > min(speech.end_ms + MAX_FINAL_DELAY_MS, final.time_ms)
            is_merged = next_start_ms - speech.end_ms < MERGED_UTTERANCES.bound_ms
            if is_late or is_merged:
                irregularity_times.append(min(speech.end_ms, final.time_ms))
            next_start_ms = speech.start_ms
        return final.time_ms - max(irregularity_times, default=-math.inf)


def _get_end_with_mute_timeout(speech: UserSpeechInterval) -> int:
    return speech.end_ms + MUTE_TIMEOUT_MS if speech.is_muted else speech.end_ms
