"""No lost input: each utterance and tool call is processed, or rejected with an event and a valid reason."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from cueline.messages.turns import Acknowledged, InputDiscarded
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline, format_span
from cueline.simulator.checker.analysis.text import (
    Tokens,
    contains_tokens,
    find_tokens,
    is_phrase_sequence,
    tokenize,
)
from cueline.simulator.checker.documented_limits import MIN_RESTATED_WORDS, MIN_SPEECH_MS
from cueline.simulator.checker.invariants.lost_tool_calls import check_lost_tool_calls
from cueline.simulator.checker.record import SessionApiCall, TranscriptEvent
from cueline.simulator.checker.tolerances import FATAL_CRASH, UNNUMBERED_TRANSCRIPT

_DTMF_INPUT_PATTERN = re.compile(r"\(keypad: [^)]*\)")
_DiscardEvents = Timeline[tuple[int, InputDiscarded]]
_UserInput = SessionApiCall | TranscriptEvent
"""A typed message, or the last transcript of an utterance."""


@dataclass(eq=False)
class _Destination:
    """A turn, a stored backchannel or a discard event, which accounts for some of the user's input."""

    time_ms: float
    tokens: Tokens
    unmatched_tokens: Counter[str]


def check_no_lost_input(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `no lost input` guarantee."""
    if not analysis.record.close_events:
        return
    if analysis.record.is_scripted:
        turns = _list_turns(analysis)
        discards = analysis.index_events(InputDiscarded)
        yield from _check_utterances(analysis, turns, discards)
        yield from _check_excess_tokens(analysis, turns)
        yield from _check_discard_reasons(analysis, discards)
        yield from _check_duplicate_events(analysis, discards)
        yield from _check_noise_events(analysis, discards)
    yield from check_lost_tool_calls(analysis)


def _list_turns(analysis: CallAnalysis) -> list[tuple[float, str]]:
    """Return the commit time and the last text of each turn. Text stored at the close has infinite time."""
    reported_texts = Counter(text for _, text in analysis.turn_texts)
    reported_texts.update(event.text for _, event in analysis.index_events(Acknowledged))
    stored_texts = Counter(message.content for message in analysis.record.history if message.role == "user")
    return [*analysis.turn_texts, *((math.inf, text) for text in (stored_texts - reported_texts).elements())]


def _index_destinations(
    analysis: CallAnalysis, turns: list[tuple[float, str]], discards: _DiscardEvents
) -> Timeline[_Destination]:
    texts = [*turns, *((time_ms, event.text) for time_ms, event in analysis.index_events(Acknowledged))]
    texts += ((time_ms, event.text) for time_ms, event in discards if event.reason != "duplicate")
    destinations = (_Destination(time_ms, tokenize(text), Counter(tokenize(text))) for time_ms, text in texts)
    return Timeline(analysis.usage, destinations, lambda destination: destination.time_ms)


def _list_inputs(analysis: CallAnalysis) -> list[tuple[int, _UserInput]]:
    """Return each input with the time of its first text.

    Interims come last, since an interim may have been replaced by a final with the same text.
    """
    inputs: list[tuple[int, _UserInput]] = [
        (message.time_ms, message) for message in analysis.user.typed_messages
    ]
    for utterance in analysis.transcripts.list_transcribed_utterances():
        is_copy = utterance.transcripts[0].is_resent and utterance.speech.start_ms == utterance.speech.end_ms
        if not is_copy:  # a copy may count as new speech, but the caller said its words only once
            inputs.append((utterance.transcripts[0].time_ms, utterance.transcripts[-1]))

    def get_sort_key(entry: tuple[int, _UserInput]) -> tuple[bool, int]:
        start_ms, user_input = entry
        is_interim = isinstance(user_input, TranscriptEvent) and not user_input.is_final
        return is_interim, start_ms

    return sorted(inputs, key=get_sort_key)


def _check_utterances(
    analysis: CallAnalysis, turns: list[tuple[float, str]], discards: _DiscardEvents
) -> Iterator[str]:
    # Any assignment that gives each input its own tokens shows that none was lost. Greedy matching may miss
    # one, as when a "yes" consumes a word of a longer turn, so a second order is tried.
    unmatched_inputs = _list_unmatched_inputs(analysis, turns, discards, prefers_exact_match=False)
    if unmatched_inputs and not _list_unmatched_inputs(analysis, turns, discards, prefers_exact_match=True):
        return
    fatal_crash_ms = analysis.fatal_crash_ms
    for user_input in unmatched_inputs:
        time_ms = user_input.time_ms
        if analysis.has_crashed_twice(time_ms):
            continue
        if fatal_crash_ms is not None and analysis.usage.allow(FATAL_CRASH, fatal_crash_ms - time_ms):
            continue
        if not (isinstance(user_input, TranscriptEvent) and _may_be_misattributed(analysis, user_input)):
            yield f"the caller's {user_input.text!r} at {time_ms} ms is in no turn and no discard event"


def _list_unmatched_inputs(
    analysis: CallAnalysis,
    turns: list[tuple[float, str]],
    discards: _DiscardEvents,
    *,
    prefers_exact_match: bool,
) -> list[_UserInput]:
    destinations = _index_destinations(analysis, turns, discards)

    def match_input(user_input: _UserInput, start_ms: int, end_ms: float) -> bool:
        tokens = _remove_restated_prefix(analysis, user_input, discards)
        candidates = list(destinations.iter_near(start_ms, end_ms))
        if prefers_exact_match:
            candidates.sort(key=lambda destination: destination.tokens != tokens)
        if _consume_tokens(tokens, iter(candidates), allow_split=False):
            return True
        # A backchannel may be reported in several events.
        is_backchannel = analysis.user.is_backchannel(user_input.text)
        return is_backchannel and _consume_tokens(tokens, iter(candidates), allow_split=True)

    # The first pass searches only up to the next turn, so that no input consumes the tokens of a later one.
    remaining_inputs = [
        (start_ms, user_input)
        for start_ms, user_input in _list_inputs(analysis)
        if analysis.usage.is_before(user_input.time_ms, analysis.end_ms)
        and not match_input(user_input, start_ms, analysis.user.turns.get_time_after(user_input.time_ms))
    ]
    return [
        user_input
        for start_ms, user_input in remaining_inputs
        if not match_input(user_input, start_ms, math.inf)
    ]


def _remove_restated_prefix(
    analysis: CallAnalysis, user_input: _UserInput, discards: _DiscardEvents
) -> Tokens:
    """docs/turns.md: a cumulative final starts with the text of earlier finals, which counts only once."""
    tokens = tokenize(user_input.text)
    for _, event in discards.iter_near(user_input.time_ms, user_input.time_ms):
        prefix = tokenize(event.text)
        if event.reason != "duplicate" or not MIN_RESTATED_WORDS <= len(prefix) < len(tokens):
            continue
        earlier_tokens: Tokens = ()
        for transcript in analysis.transcripts.timeline.iter_backward(user_input.time_ms):
            if transcript is user_input:  # the transcripts so far came after it, at the same time
                earlier_tokens = ()
            elif transcript.is_final:
                earlier_tokens = tokenize(transcript.text) + earlier_tokens
            if len(earlier_tokens) >= len(prefix) and transcript.time_ms < user_input.time_ms:
                break
        if earlier_tokens[-len(prefix) :] == prefix == tokens[: len(prefix)]:
            return tokens[len(prefix) :]
    return tokens


def _may_be_misattributed(analysis: CallAnalysis, transcript: TranscriptEvent) -> bool:
    """With no segment numbers, an interim may be replaced, and a final may be stored in another turn."""
    transcripts = analysis.transcripts
    if transcript.has_segment_number:
        return False
    if transcript.is_final:
        tokens = tokenize(transcript.text)
        if not any(contains_tokens(text, tokens) for _, text in reversed(analysis.turn_texts)):
            return False
        first_transcript = transcripts.get_utterance(transcript).transcripts[0]
        # An identical final that joined an earlier utterance may have consumed the tokens of `transcript`.
        identical_finals = (
            other for other in transcripts.timeline if other.is_final and tokenize(other.text) == tokens
        )
        return any(map(transcripts.may_join_earlier_utterance, (first_transcript, *identical_finals)))
    later_transcripts = transcripts.timeline.iter_between(transcript.time_ms)
    successor = next((later for later in later_transcripts if later.speech is not transcript.speech), None)
    if successor and analysis.usage.allow(UNNUMBERED_TRANSCRIPT, successor.time_ms - transcript.time_ms):
        return True
    return transcripts.may_join_earlier_utterance(transcript)


def _consume_tokens(tokens: Tokens, destinations: Iterator[_Destination], *, allow_split: bool) -> bool:
    """Remove `tokens` from the first destination that has them unmatched, and return whether one did.

    With `allow_split`, they may come from several destinations.
    """
    missing_tokens = Counter(tokens)
    matches: list[tuple[_Destination, Counter[str]]] = []
    for destination in destinations:
        available_tokens = destination.unmatched_tokens
        if allow_split or (
            missing_tokens <= available_tokens and find_tokens(tokens, destination.tokens) is not None
        ):
            matches.append((destination, missing_tokens & available_tokens))
            missing_tokens -= available_tokens
            if not missing_tokens:
                break
    if missing_tokens:
        return False
    for destination, matched_tokens in matches:
        destination.unmatched_tokens -= matched_tokens
    return True


def _check_excess_tokens(analysis: CallAnalysis, turns: list[tuple[float, str]]) -> Iterator[str]:
    """Each token of the user's input may be in the turns only once."""
    transcripts = analysis.transcripts
    excess = Counter(token for _, text in turns for token in tokenize(_DTMF_INPUT_PATTERN.sub("", text)))
    excess.subtract(token for message in analysis.user.typed_messages for token in tokenize(message.text))
    utterances = transcripts.list_transcribed_utterances()
    for utterance in utterances:
        excess.subtract(tokenize(utterance.transcripts[-1].text))
    if not +excess:
        return
    for utterance in utterances:
        *interims, last_transcript = utterance.transcripts
        interim_texts = {interim.text for interim in interims}
        interim_tokens = Counter(token for text in interim_texts for token in tokenize(text))
        if interim_tokens & excess and (
            not analysis.usage.is_before(last_transcript.time_ms, analysis.end_ms)
            or analysis.has_crashed_twice(last_transcript.time_ms)
            or transcripts.may_be_split(utterance)
            or transcripts.may_join_earlier_utterance(last_transcript)
        ):
            excess.subtract(interim_tokens)
    if not +excess:
        return
    for duplicate in transcripts.duplicates:
        if transcripts.may_join_earlier_utterance(duplicate):
            excess.subtract(tokenize(duplicate.text))
    if excess_tokens := [*excess.elements()]:
        yield f"the turns contain {' '.join(excess_tokens)!r} more often than the caller's transcripts do"


def _check_discard_reasons(analysis: CallAnalysis, discards: _DiscardEvents) -> Iterator[str]:
    phrases = analysis.settings.language.backchannels + analysis.settings.language.farewells
    for time_ms, event in discards:
        tokens = tokenize(event.text)
        if event.reason == "backchannel":
            is_valid = is_phrase_sequence(tokens, phrases, allow_prefix=False)
        elif event.reason == "echo":
            transcripts = analysis.transcripts.timeline.iter_backward(time_ms)
            transcript = next((earlier for earlier in transcripts if tokenize(earlier.text) == tokens), None)
            is_valid = transcript is not None and analysis.user.may_be_echo(transcript)
        else:  # `_check_utterances` detects a false duplicate, whose tokens stay unmatched
            is_valid = event.reason == "duplicate" or not tokens
        if not is_valid:
            yield f"{event.text!r} at {time_ms} ms was wrongly discarded as {event.reason}"


def _check_duplicate_events(analysis: CallAnalysis, discards: _DiscardEvents) -> Iterator[str]:
    for duplicate in analysis.transcripts.duplicates:
        time_ms = duplicate.time_ms
        has_event = any(event.reason == "duplicate" for _, event in discards.iter_near(time_ms, time_ms))
        if not analysis.usage.is_before(time_ms, analysis.end_ms):
            continue
        if has_event or analysis.user.is_backchannel(duplicate.text):
            continue  # a duplicate of a backchannel may be reported with either reason
        if not (
            analysis.has_crashed_twice(time_ms) or analysis.transcripts.may_join_earlier_utterance(duplicate)
        ):
            yield f"the duplicate final {duplicate.text!r} at {time_ms} ms has no discard event"


def _check_noise_events(analysis: CallAnalysis, discards: _DiscardEvents) -> Iterator[str]:
    utterances = analysis.transcripts.utterances.values()
    burst_end_times: dict[int, float] = {}
    for utterance in utterances:
        start_ms = utterance.burst_start_ms
        end_ms = analysis.transcripts.get_audio_end(utterance.speech)
        burst_end_times[start_ms] = max(burst_end_times.get(start_ms, 0), end_ms)
    for utterance in utterances:
        speech = utterance.speech
        due_ms = burst_end_times[utterance.burst_start_ms] + analysis.settings.final_wait_ms + MIN_SPEECH_MS
        if (
            speech.end_ms - speech.start_ms < MIN_SPEECH_MS
            or due_ms > analysis.end_ms
            or utterance.is_delayed
        ):
            continue
        if analysis.transcripts.timeline.has_near(utterance.burst_start_ms, due_ms):
            continue
        if not any(event.reason == "noise" for _, event in discards.iter_near(speech.start_ms, due_ms)):
            interval = format_span(speech.start_ms, speech.end_ms)
            yield f"the audio {interval} has no transcript and no noise event"
