"""Derives from the user's input alone when it must interrupt the agent, and when it may."""

from collections.abc import Iterator
from functools import cached_property

from cueline.simulator.checker.analysis.dtmf import DtmfIndex
from cueline.simulator.checker.analysis.intervals import Intervals, Span, Timeline, index_spans, index_times
from cueline.simulator.checker.analysis.speech import SpeechIndex
from cueline.simulator.checker.analysis.text import find_tokens, is_phrase_sequence, tokenize
from cueline.simulator.checker.analysis.transcripts import (
    RequiredInterruption,
    TranscriptIndex,
    UserUtterance,
)
from cueline.simulator.checker.documented_limits import MIN_SPEECH_MS, WORDLESS_HOLD_MS
from cueline.simulator.checker.record import SessionRecord, TranscriptEvent
from cueline.simulator.checker.tolerances import ECHO, VAD_LATENCY, ToleranceUsage


class UserInputIndex:
    """The user's speech, typed text and DTMF input up to `end_ms`, and the turns that were committed."""

    def __init__(
        self,
        record: SessionRecord,
        usage: ToleranceUsage,
        transcripts: TranscriptIndex,
        agent_speech: SpeechIndex,
        end_ms: float,
    ) -> None:
        self._record = record
        self._usage = usage
        self._transcripts = transcripts
        self._agent_speech = agent_speech
        self._delay_requests = Timeline(
            usage, record.get_api_calls("wait"), lambda api_call: api_call.time_ms
        )
        self.turns = Timeline(usage, record.turns, lambda turn: turn[0])
        """The commit time and the text of each turn."""
        self.typed_messages = [
            message
            for message in record.get_api_calls("text")
            if message.time_ms <= end_ms and tokenize(message.text)
        ]
        self.dtmf = DtmfIndex(record, usage, end_ms)
        typed_times = (message.time_ms for message in self.typed_messages)
        self.text_input_times = index_times(usage, (*typed_times, *self.dtmf.turn_input_times))
        """When typed text or DTMF input may have been added to a turn."""
        self.input_times = index_times(usage, (*transcripts.timeline.times, *self.text_input_times))
        """When a transcript, typed text or DTMF input arrived."""
        interruptions = (
            interruption for interruption in self._iter_interruptions() if interruption.time_ms < end_ms
        )
        self.interruptions = Timeline(usage, interruptions, lambda interruption: interruption.time_ms)
        for interruption in self.interruptions:
            if interruption.speech:
                transcripts.utterances[interruption.speech].interruptions.append(interruption)

    def get_last_turn_time(self, time_ms: float) -> int:
        """Return the commit time of the last turn up to and including `time_ms`, or 0 if there is none."""
        turn = self.turns.get_latest(time_ms)
        return turn[0] if turn else 0

    def may_have_open_turn(self, time_ms: float) -> bool:
        """Return whether input arrived between the last turn's commit and `time_ms`."""
        return self.input_times.has_near(self.turns.get_time_before(time_ms), time_ms)

    def get_requested_delays(self, time_ms: float) -> list[int]:
        """Return the endpointing delays from `wait_for_answer` that may apply at `time_ms`.

        A delay that is requested during a turn applies to the next turn.
        """
        start_ms = self.turns.get_time_before(self.turns.get_time_before(time_ms))
        return [api_call.wait_ms for api_call in self._delay_requests.iter_near(start_ms, time_ms)]

    @cached_property
    def endpointing_spans(self) -> Intervals[Span]:
        """When the agent is allowed to be waiting for the user to finish."""
        settings = self._record.settings
        default_delay_ms = max(
            settings.trailing_wait_ms,
            settings.neutral_wait_ms,
            settings.finished_wait_ms,
            settings.final_wait_ms,
        )

        def get_deadline(time_ms: float) -> float:
            return time_ms + max((default_delay_ms, *self.get_requested_delays(time_ms))) + MIN_SPEECH_MS

        spans: list[Span] = [(time_ms, get_deadline(time_ms)) for time_ms in self.input_times]
        spans += ((time_ms, time_ms + settings.keypad_wait_ms) for time_ms in self.dtmf.turn_input_times)
        # Restarted actors cannot know that the user has finished, so the delay of an open turn restarts.
        for crash in self._record.get_faults("actor"):
            if self.may_have_open_turn(crash.start_ms):
                spans.append((crash.start_ms, get_deadline(crash.start_ms)))
        for speech in self._record.speech_intervals:
            end_ms = self._transcripts.get_audio_end(speech)
            if self.input_times.has_near(speech.start_ms, end_ms):
                spans.append((speech.start_ms, get_deadline(end_ms)))
            else:
                spans.append((speech.start_ms, end_ms + settings.resume_wait_ms + MIN_SPEECH_MS))
        return index_spans(spans)

    def get_hold_end(self, utterance: UserUtterance) -> float:
        """Return the latest time at which the audio of `utterance` must keep the agent from speaking."""
        hold_ms = WORDLESS_HOLD_MS - VAD_LATENCY.bound_ms
        end_ms: float = utterance.burst_start_ms + hold_ms
        for interruption in utterance.interruptions:
            if interruption.time_ms < end_ms:
                end_ms = max(end_ms, interruption.time_ms + hold_ms)
        return end_ms

    def is_backchannel(self, text: str, *, allow_prefix: bool = False) -> bool:
        """Return whether `text` consists of backchannels. With `allow_prefix`, the last may be incomplete."""
        phrases = self._record.settings.language.backchannels
        return is_phrase_sequence(tokenize(text), phrases, allow_prefix=allow_prefix)

    def may_be_echo(self, transcript: TranscriptEvent) -> bool:
        """Return whether the `echo` tolerance lets the runtime discard `transcript`."""
        start_ms = self._transcripts.get_utterance(transcript).burst_start_ms - ECHO.bound_ms
        end_ms = self._transcripts.get_audio_end(transcript.speech)
        tokens = tokenize(transcript.text)
        was_played = any(
            find_tokens(tokens, played_tokens) is not None
            for played_tokens in self._agent_speech.get_played_tokens(start_ms, end_ms)
        )
        return was_played and self._usage.allow(ECHO, 0)

    def _iter_interruptions(self) -> Iterator[RequiredInterruption]:
        for utterance in self._transcripts.utterances.values():
            yield from self._iter_spoken_interruptions(utterance)
        for message in self.typed_messages:
            yield RequiredInterruption(message.time_ms, message.text, speech=None, starts_utterance=True)
        for time_ms in self.dtmf.interruption_times:
            yield RequiredInterruption(time_ms, "keypad", speech=None, starts_utterance=True)

    def _iter_spoken_interruptions(self, utterance: UserUtterance) -> Iterator[RequiredInterruption]:
        previous_tokens = None
        for transcript in utterance.transcripts:
            is_first = transcript is utterance.transcripts[0]
            has_changed = tokenize(transcript.text) != previous_tokens
            previous_tokens = tokenize(transcript.text)
            if not has_changed or self.is_backchannel(transcript.text, allow_prefix=True):
                continue
            if not is_first and self._has_other_input_since(utterance.transcripts[0], transcript.time_ms):
                return  # the transcript amends an older turn, which interrupts nothing
            if not (self.may_be_echo(transcript) or self._transcripts.may_join_earlier_utterance(transcript)):
                yield RequiredInterruption(
                    transcript.time_ms, transcript.text, speech=transcript.speech, starts_utterance=is_first
                )

    def _has_other_input_since(self, transcript: TranscriptEvent, end_ms: int) -> bool:
        later_transcripts = self._transcripts.timeline.iter_near(transcript.time_ms, end_ms)
        if any(later.speech is not transcript.speech for later in later_transcripts):
            return True
        return self.text_input_times.has_near(transcript.time_ms, end_ms)
