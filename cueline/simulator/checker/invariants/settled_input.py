"""Settled input: a write starts only on final transcripts of all the caller's speech so far.

No reply plays on an interim transcript while its final is still due.
"""

import math
from collections.abc import Iterator

from cueline.messages.chat import ChatMessage
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline, format_span
from cueline.simulator.checker.analysis.text import Tokens, contains_tokens, tokenize
from cueline.simulator.checker.analysis.tool_calls import RequestedToolCall
from cueline.simulator.checker.analysis.transcripts import UserUtterance
from cueline.simulator.checker.documented_limits import MIN_SPEECH_MS
from cueline.simulator.checker.invariants.confirmation import is_agreement
from cueline.simulator.checker.record import ObservedToolRun
from cueline.simulator.checker.tolerances import (
    MERGED_UTTERANCES,
    UNNUMBERED_TRANSCRIPT,
    UNTRANSCRIBED_SPEECH,
    VAD_LATENCY,
)


def check_settled_input(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `settled input` guarantee."""
    if not analysis.record.is_scripted:
        return
    checker = _SettlementChecker(analysis)
    yield from checker.check_writes()
    yield from checker.check_replies()
    yield from checker.check_refusals()
    yield from _check_quoted_arguments(analysis)


class _SettlementChecker:
    def __init__(self, analysis: CallAnalysis) -> None:
        self._analysis = analysis
        self._user = analysis.user
        self._usage = analysis.usage
        utterances = analysis.transcripts.utterances.values()
        self._by_start_time = Timeline(self._usage, utterances, lambda utterance: utterance.speech.start_ms)
        finalized = (utterance for utterance in utterances if utterance.final)
        self._turn_texts = Timeline(analysis.usage, analysis.turn_texts, lambda turn: turn[0])
        self._by_final_time = Timeline(self._usage, finalized, lambda utterance: utterance.final_ms)

    def check_writes(self) -> Iterator[str]:
        """Check each utterance against each write, until a write starts after its final or a later turn."""
        pending_utterances: list[UserUtterance] = []
        added_count = 0
        for run in self._analysis.tool_calls.side_effect_runs:
            started_count = self._by_start_time.count_until(run.start)
            pending_utterances += self._by_start_time.items[added_count:started_count]
            added_count = started_count
            for utterance in pending_utterances:
                if problem := self._find_problem(run, utterance):
                    yield f"{run.tool.name} started at {run.start} ms with {run.args}, {problem}"
                    break
            pending_utterances = [
                utterance
                for utterance in pending_utterances
                if run.start < utterance.final_ms < math.inf
                or (not utterance.final and self._is_current(utterance, run.start))
            ]

    def check_replies(self) -> Iterator[str]:
        """Check that no reply starts while the final of the current turn is due."""
        sources = (
            source
            for source in self._analysis.speech.played_sources
            if (source.generation or source.is_verbatim) and not source.may_continue_previous
        )
        replies = Timeline(self._usage, sources, lambda source: source.start_ms)
        for utterance in self._by_start_time:
            if not utterance.interruptions or utterance.is_delayed:
                continue
            interim = utterance.interruptions[0]
            end_ms = min(utterance.final_ms, utterance.speech.end_ms + self._analysis.settings.final_wait_ms)
            for reply in replies.iter_inside(interim.time_ms, end_ms):
                time_ms = reply.start_ms
                if self._is_current(utterance, time_ms) and not self._may_use_other_final(utterance, time_ms):
                    yield f"{reply} started at {time_ms} ms, while the final of {interim.text!r} was due"

    def check_refusals(self) -> Iterator[str]:
        """Check that a queued write is refused only if this turn or the previous one lacks a final."""
        turns = self._user.turns
        for tool_call in self._analysis.tool_calls.admitted:
            if tool_call.is_refused or tool_call.last_state != "refused":
                continue
            refused_ms, _ = tool_call.state_changes[-1]
            turn_ms = turns.get_time_before(refused_ms + self._usage.tie_ms)
            previous_turn_ms = turns.get_time_before(turn_ms)
            start_ms = turns.get_time_before(previous_turn_ms) - self._analysis.settings.transcript_timeout_ms
            utterances = self._by_start_time.iter_between(start_ms, refused_ms)
            if not any(self._may_lack_final(utterance, refused_ms) for utterance in utterances):
                yield f"{tool_call.name} was refused at {refused_ms} ms, although every final had arrived"

    def _may_lack_final(self, utterance: UserUtterance, time_ms: float) -> bool:
        transcripts = utterance.transcripts
        ends_with_interim = bool(transcripts) and not transcripts[-1].is_final
        if (
            ends_with_interim
            or utterance.is_delayed
            or not self._usage.is_before(utterance.final_ms, time_ms)
        ):
            return True
        return bool(transcripts) and self._analysis.transcripts.may_be_split(utterance)

    def _is_current(self, utterance: UserUtterance, time_ms: float) -> bool:
        """Return whether no turn after the one that `utterance` belongs to was committed by `time_ms`."""
        start_ms: float = utterance.speech.start_ms
        if utterance.interruptions and utterance.interruptions[0].time_ms <= time_ms:
            start_ms = utterance.interruptions[0].time_ms
            start_ms = min((start_ms, *self._iter_amended_turn_times(utterance, start_ms)))
        turn_ms = self._user.turns.get_next_time(start_ms)
        return self._user.turns.get_time_after(turn_ms) > time_ms + self._usage.tie_ms

    def _iter_amended_turn_times(self, utterance: UserUtterance, end_ms: float) -> Iterator[float]:
        """Yield the commit time of each turn before `end_ms` to which the final of `utterance` was added."""
        final_tokens = tokenize(utterance.transcripts[-1].text)
        for time_ms, text in self._turn_texts.iter_between(utterance.transcripts[0].time_ms, end_ms):
            if contains_tokens(text, final_tokens):
                yield time_ms

    def _may_use_other_final(self, utterance: UserUtterance, time_ms: float) -> bool:
        """With no segment numbers, the final of another utterance may be attributed to `utterance`."""
        interims = [transcript for transcript in utterance.transcripts if transcript.time_ms <= time_ms]
        if not interims or interims[0].has_segment_number:
            return False
        last_activity_ms = max(utterance.speech.end_ms, interims[-1].time_ms)
        return any(
            self._usage.allow(UNNUMBERED_TRANSCRIPT, other.final_ms - last_activity_ms)
            for other in self._by_final_time.iter_between(interims[0].time_ms, time_ms)
        )

    def _find_problem(self, run: ObservedToolRun, utterance: UserUtterance) -> str | None:
        """Return why `utterance` was not settled when `run` started, or None if it was."""
        usage = self._usage
        speech = utterance.speech
        transcripts = [
            transcript
            for transcript in utterance.transcripts
            if not usage.is_before(run.start, transcript.time_ms)
        ]
        has_final = not usage.is_before(run.start, utterance.final_ms)
        tool_call = self._analysis.tool_calls.by_run.get(run)
        if transcripts and transcripts[-1].is_final and has_final:
            problem = self._find_stale_request(tool_call, utterance, run.start) if tool_call else None
            if problem is None or usage.is_before(transcripts[0].time_ms, run.start):
                return problem
            has_final = False  # its only transcript may have arrived just after the run started
        if transcripts and usage.is_before(transcripts[0].time_ms, run.start):
            return self._find_unsettled_interim(tool_call, utterance, transcripts[-1].text, run.start)
        if has_final or speech.end_ms - speech.start_ms < MIN_SPEECH_MS or utterance.is_delayed:
            return None
        if run.start < speech.end_ms:
            is_undetected = usage.allow(VAD_LATENCY, run.start - speech.start_ms)
            return None if is_undetected else "while the caller was speaking"
        if self._is_covered(utterance, run.start):
            return None
        return f"with no transcript of the audio {format_span(speech.start_ms, speech.end_ms)}"

    def _find_stale_request(
        self, tool_call: RequestedToolCall, utterance: UserUtterance, time_ms: int
    ) -> str | None:
        final = utterance.transcripts[-1]
        tokens = tokenize(final.text)
        is_current = self._is_current(utterance, time_ms)
        is_backchannel = self._user.is_backchannel(final.text)
        has_interrupted = any(
            tokenize(interruption.text) == tokens for interruption in utterance.interruptions
        )
        if is_backchannel and not has_interrupted:  # at most an incorrect interim opened a turn
            return None
        if tool_call.unconfirmed_original:
            is_answer = is_current and final.time_ms > tool_call.unconfirmed_original.admitted_ms
            if not is_answer or is_backchannel or is_agreement(final.text, self._analysis.settings.language):
                return None
            problem = f"but the caller's answer was {final.text!r}"
        else:
            request_ms = tool_call.generation.start_ms
            is_request_older = self._usage.is_before(request_ms, utterance.get_first_time(final.text))
            if not is_request_older and any(_iter_user_messages(tool_call, tokens)):
                return None
            if not is_current and self._analysis.may_exceed_context(request_ms):
                return None
            problem = f"from a request that lacked the caller's {final.text!r}"
        if self._user.may_be_echo(final) or self._analysis.has_crashed_twice(final.time_ms):
            return None
        return problem

    def _find_unsettled_interim(
        self, tool_call: RequestedToolCall | None, utterance: UserUtterance, interim_text: str, time_ms: int
    ) -> str | None:
        is_in_turn = any(interruption.time_ms <= time_ms for interruption in utterance.interruptions)
        if not is_in_turn:
            is_settled = utterance.final_ms <= time_ms or self._is_superseded(utterance, time_ms)
        elif self._is_current(utterance, time_ms):
            is_settled = False
        else:  # a later turn has replaced the interim, so the request must not contain it
            is_settled = tool_call is None or not self._request_has_interim(tool_call, tokenize(interim_text))
        if is_settled or self._may_use_other_final(utterance, time_ms):
            return None
        return f"on the interim transcript {interim_text!r}"

    def _request_has_interim(self, tool_call: RequestedToolCall, tokens: Tokens) -> bool:
        """Return whether the request has `tokens` more often than the finals and typed messages do."""
        request_count = len([*_iter_user_messages(tool_call, tokens)])
        if not request_count:
            return False
        settled_texts = [
            utterance.transcripts[-1].text
            for utterance in self._by_final_time
            if utterance.transcripts and utterance.transcripts[-1].is_final
        ]
        settled_texts += (message.text for message in self._user.typed_messages)
        return request_count > sum(1 for text in settled_texts if contains_tokens(text, tokens))

    def _is_superseded(self, utterance: UserUtterance, time_ms: int) -> bool:
        """Return whether typed text, DTMF input or a later utterance's final followed `utterance`."""
        start_ms = utterance.speech.start_ms
        if self._user.text_input_times.has_near(start_ms, time_ms):
            return True
        finalized = self._by_final_time.iter_near(start_ms, time_ms)
        return any(other.speech.start_ms > start_ms and other.transcripts for other in finalized)

    def _is_covered(self, utterance: UserUtterance, time_ms: int) -> bool:
        """Return whether a write may start at `time_ms`, although `utterance` has no transcript yet."""
        speech = utterance.speech
        if self._user.text_input_times.has_near(speech.start_ms, time_ms):
            return True
        finalized = _find_other(self._by_final_time.iter_near(speech.start_ms, time_ms), utterance)
        if finalized and not speech.text:
            return True  # the audio was noise, so no text is missing
        previous = _find_other(self._by_start_time.iter_backward(speech.start_ms), utterance)
        if previous and (
            finalized or speech.end_ms - MERGED_UTTERANCES.bound_ms <= previous.final_ms <= time_ms
        ):
            gap_ms = speech.start_ms - previous.speech.end_ms
            if self._usage.allow(MERGED_UTTERANCES, gap_ms):
                return True
        deadline_ms = speech.end_ms + self._analysis.settings.transcript_timeout_ms
        if self._is_superseded(utterance, time_ms):
            if self._user.turns.get_next_time(deadline_ms) <= time_ms + self._usage.tie_ms:
                return True  # the transcript timed out, and the caller has since completed a turn
        elif utterance.transcripts and self._usage.is_before(time_ms, deadline_ms):
            return False  # the transcript would have arrived if the write had waited
        if finalized is None:
            return False
        return self._usage.allow(UNTRANSCRIBED_SPEECH, finalized.speech.start_ms - speech.end_ms)


def _find_other(utterances: Iterator[UserUtterance], excluded: UserUtterance) -> UserUtterance | None:
    return next((utterance for utterance in utterances if utterance is not excluded), None)


def _iter_user_messages(tool_call: RequestedToolCall, tokens: Tokens) -> Iterator[ChatMessage]:
    """Yield the user messages in the request of `tool_call` that contain `tokens`, latest first."""
    for message in reversed(tool_call.generation.messages):
        if message.role == "user" and contains_tokens(message.content, tokens):
            yield message


def _check_quoted_arguments(analysis: CallAnalysis) -> Iterator[str]:
    """An argument that the scripted LLM copied from a user message must be in the caller's real input."""
    quoted_values = analysis.record.quoted_values
    if not quoted_values:
        return
    texts = [(speech.end_ms, speech.text) for speech in analysis.record.speech_intervals]
    texts += ((message.time_ms, message.text) for message in analysis.user.typed_messages)
    inputs = Timeline(analysis.usage, texts, lambda entry: entry[0])
    for run in analysis.tool_calls.side_effect_runs:
        for value in run.args.values():
            if not (isinstance(value, str) and value.casefold() in quoted_values):
                continue
            if not any(contains_tokens(text, tokenize(value)) for _, text in inputs.iter_backward(run.start)):
                yield f"{run.tool.name} started at {run.start} ms with {value!r}, which the caller never said"
