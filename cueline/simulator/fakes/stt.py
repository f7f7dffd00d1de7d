"""The STT of a simulation, which derives its transcripts from the scenario instead of the audio."""

import asyncio
import bisect
import math
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple, Self

from cueline.actors.text import join_words, normalize_words, split_words
from cueline.messages.audio import Transcript
from cueline.runtime.clock import Clock
from cueline.simulator.checker.record import InjectedFault, SessionRecord, TranscriptEvent, UserSpeechInterval
from cueline.simulator.fakes.user_script import UserScriptScheduler
from cueline.simulator.faults import FaultInjector, raise_or_stall
from cueline.simulator.scenario import Fault, Resend, Utterance

_INTERIM_INTERVAL_MS = 200
_CLOSING_PUNCTUATION = ".,?!。？！"


class _ScheduledTranscript(NamedTuple):
    time_ms: int
    text: str
    is_final: bool
    speech: UserSpeechInterval
    segment: int
    audio_segment: int
    """The segment of `speech`. It differs from `segment` for a final that is resent under a new number."""
    resent_speech: tuple[UserSpeechInterval, ...]
    """The utterances whose finals this transcript repeats."""


class ScriptedSTT:
    """Transcribes the scenario's utterances.

    As with a real STT, a new stream starts after the last final and numbers its segments from zero.
    """

    def __init__(
        self,
        clock: Clock,
        scheduler: UserScriptScheduler,
        faults: FaultInjector,
        record: SessionRecord,
        *,
        has_segment_numbers: bool,
    ) -> None:
        self._clock = clock
        self._scheduler = scheduler
        self._faults = faults
        self._record = record
        self._has_segment_numbers = has_segment_numbers
        self._schedule: list[_ScheduledTranscript] = []
        self._stream_queue: list[_ScheduledTranscript] = []
        """The transcripts that the current stream has not delivered yet."""
        self._first_unfinished_segment = 0
        self._segment_count = 0
        self._speech_with_text: list[UserSpeechInterval] = []
        scheduler.utterance_listeners.append(self._schedule_utterance)

    def open(self) -> Self:
        """Return this object, which is also the stream."""
        return self

    def push(self, frame: bytes, voiced: bool) -> None:
        """Discard `frame`."""

    def transcripts(self) -> AsyncIterator[Transcript]:
        """Start a new stream that is subject to the scenario's faults."""
        return self.read_stream(has_faults=True)

    async def read_stream(self, *, has_faults: bool) -> AsyncIterator[Transcript]:
        """Yield the transcripts of one stream. Faults in "stt" apply only if `has_faults` is true."""
        opened_at_ms = self._clock.now()
        first_segment = self._first_unfinished_segment
        fault = self._find_stream_failure(opened_at_ms) if has_faults else None
        failure_ms = max(opened_at_ms, fault.start) if fault else math.inf
        queue = self._reset_stream_queue(opened_at_ms)
        while True:
            delivery_ms = max(opened_at_ms, queue[0].time_ms) if queue else math.inf
            if not await self._scheduler.sleep_or_poll(min(delivery_ms, failure_ms)):
                continue
            if delivery_ms < failure_ms:
                delivery_ms = self._apply_stalls(delivery_ms, has_faults=has_faults)
            if fault and delivery_ms >= failure_ms:
                await self._fail_stream(fault, round(failure_ms))
                return
            transcript = queue.pop(0)
            if delivery_ms > self._clock.now():
                await self._clock.sleep_until(delivery_ms)
            yield self._deliver_transcript(transcript, transcript.segment - first_segment)

    def _find_stream_failure(self, opened_at_ms: int) -> Fault | None:
        for fault in self._faults.get_faults("stt"):
            if fault.kind != "stall" and fault.to >= opened_at_ms:
                return fault
        return None

    def _reset_stream_queue(self, now_ms: int) -> list[_ScheduledTranscript]:
        """Queue the latest overdue transcript of each unfinished segment, then all future transcripts."""
        self._schedule = [
            transcript
            for transcript in self._schedule
            if transcript.audio_segment >= self._first_unfinished_segment
        ]
        latest_overdue = {
            (transcript.segment, bool(transcript.resent_speech)): transcript
            for transcript in self._schedule
            if transcript.time_ms < now_ms
        }
        future_transcripts = [transcript for transcript in self._schedule if transcript.time_ms >= now_ms]
        self._stream_queue = [*latest_overdue.values(), *future_transcripts]
        return self._stream_queue

    def _apply_stalls(self, time_ms: float, *, has_faults: bool) -> float:
        components = ("input", "stt") if has_faults else ("input",)
        delivery_ms = self._faults.apply_stalls(time_ms, *components)
        is_audio_stalled = self._faults.apply_stalls(time_ms, "input") > time_ms
        if is_audio_stalled:
            delivery_ms += 1  # A transcript must not arrive before its audio.
        return delivery_ms

    async def _fail_stream(self, fault: Fault, start_ms: int) -> None:
        await self._clock.sleep_until(start_ms)
        if fault.kind != "unresponsive":
            now_ms = self._clock.now()
            self._record.faults.append(InjectedFault("stt", fault.kind, start_ms=now_ms, end_ms=now_ms))
            await raise_or_stall(fault)
            return
        queue = self._stream_queue
        try:
            await asyncio.Event().wait()
        finally:
            has_undelivered_transcript = bool(queue) and queue[0].time_ms <= self._clock.now()
            if has_undelivered_transcript:
                self._record.faults.append(
                    InjectedFault("stt", fault.kind, start_ms=start_ms, end_ms=self._clock.now())
                )

    def _schedule_utterance(self, utterance: Utterance) -> None:
        resent_speech = self._find_restated_speech(utterance)
        spoken_text = "" if resent_speech else utterance.says
        speech = UserSpeechInterval(utterance.at, utterance.end_ms, spoken_text, is_muted=utterance.mutes)
        self._record.speech_intervals.append(speech)
        if speech.text:
            self._speech_with_text.append(speech)
        segment = self._allocate_segment()
        transcripts = [
            _ScheduledTranscript(
                time_ms=time_ms,
                text=text,
                is_final=is_final,
                speech=speech,
                segment=segment,
                audio_segment=segment,
                resent_speech=resent_speech,
            )
            for time_ms, text, is_final in _generate_transcripts(utterance)
        ]
        if utterance.resend:
            transcripts.append(self._build_resent_final(utterance.resend, transcripts[-1]))
        for transcript in transcripts:
            for queue in (self._schedule, self._stream_queue):
                bisect.insort(queue, transcript, key=lambda transcript: transcript.time_ms)

    def _allocate_segment(self) -> int:
        self._segment_count += 1
        return self._segment_count - 1

    def _build_resent_final(self, resend: Resend, final: _ScheduledTranscript) -> _ScheduledTranscript:
        """Return the copy of `final`, timed after all of the finals that it repeats."""
        resent_speech = tuple(self._speech_with_text[-resend.utterances :])
        earlier_finals = [
            transcript
            for transcript in self._schedule
            if transcript.is_final and transcript.speech in resent_speech
        ]
        last_final_ms = max(transcript.time_ms for transcript in (final, *earlier_finals))
        return final._replace(
            time_ms=last_final_ms + resend.after,
            text=join_words(speech.text for speech in resent_speech),
            segment=self._allocate_segment() if resend.new_segment else final.segment,
            resent_speech=resent_speech,
        )

    def _find_restated_speech(self, utterance: Utterance) -> tuple[UserSpeechInterval, ...]:
        """Return the latest utterances if `utterance` has no audio and its text is exactly theirs."""
        if utterance.lasts != 0:
            return ()
        words = normalize_words(utterance.says)
        max_utterance_count = min(len(words), len(self._speech_with_text))
        for utterance_count in range(1, max_utterance_count + 1):
            latest_speech = tuple(self._speech_with_text[-utterance_count:])
            if normalize_words(join_words(speech.text for speech in latest_speech)) == words:
                return latest_speech
        return ()

    def _deliver_transcript(self, transcript: _ScheduledTranscript, stream_segment: int) -> Transcript:
        self._record.transcripts.append(
            TranscriptEvent(
                time_ms=self._clock.now(),
                speech=transcript.speech,
                text=transcript.text,
                is_final=transcript.is_final,
                has_segment_number=self._has_segment_numbers,
                resent_intervals=transcript.resent_speech,
            )
        )
        if transcript.is_final:
            self._first_unfinished_segment = max(self._first_unfinished_segment, transcript.segment + 1)
        segment = stream_segment if self._has_segment_numbers else None
        return Transcript(transcript.text, final=transcript.is_final, segment=segment)


class FallbackSTT:
    """A second STT, which transcribes the same utterances as `primary` and has no faults."""

    def __init__(self, primary: ScriptedSTT) -> None:
        self._primary = primary

    def open(self) -> Self:
        """Return this object, which is also the stream."""
        return self

    def push(self, frame: bytes, voiced: bool) -> None:
        """Discard `frame`."""

    def transcripts(self) -> AsyncIterator[Transcript]:
        """Start a new stream after the last final that either STT delivered."""
        return self._primary.read_stream(has_faults=False)


def _generate_transcripts(utterance: Utterance) -> Iterator[tuple[int, str, bool]]:
    """Yield the time, the text and the `final` flag of each transcript of `utterance`."""
    final_ms = math.inf if utterance.final_after == "never" else utterance.end_ms + utterance.final_after
    for time_ms, text in _generate_interims(utterance):
        if time_ms <= final_ms or not utterance.says:
            yield time_ms, text, False
    is_noise = not (utterance.says or utterance.interim)
    if (utterance.says or is_noise) and final_ms != math.inf:
        yield round(final_ms), utterance.says, True


def _generate_interims(utterance: Utterance) -> Iterator[tuple[int, str]]:
    """Yield the time and the text of each interim: the completed words, in lower case."""
    if utterance.interim_after == "never":
        return
    full_text = utterance.says if utterance.interim is None else utterance.interim
    words = split_words(full_text.lower())
    duration_ms = utterance.end_ms - utterance.at
    for elapsed_ms in (*range(_INTERIM_INTERVAL_MS, duration_ms, _INTERIM_INTERVAL_MS), duration_ms):
        word_count = len(words) * elapsed_ms // duration_ms if duration_ms else len(words)
        if utterance.interim_words is not None:
            word_count = min(word_count, utterance.interim_words)
        text = join_words(words[:word_count]).rstrip(_CLOSING_PUNCTUATION)
        if text:
            yield utterance.at + elapsed_ms + utterance.interim_after, text
