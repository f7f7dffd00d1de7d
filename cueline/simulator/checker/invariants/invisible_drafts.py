"""Invisible drafts: before a commit, no write starts, no audio plays, and the turn is not stored or reported.

`on_turn` fires once for each turn.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from cueline.messages.chat import ChatMessage
from cueline.messages.turns import Acknowledged
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline, index_spans, index_times
from cueline.simulator.checker.analysis.requests import count_shared_messages
from cueline.simulator.checker.analysis.transcripts import UserUtterance
from cueline.simulator.checker.tolerances import VAD_LATENCY

_Effect = tuple[int, str]
"""The time and the description of something that the caller or the application can observe."""


def check_invisible_drafts(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `invisible drafts` guarantee."""
    if not analysis.record.is_scripted:
        return
    effects = _index_visible_effects(analysis)
    for utterance in analysis.transcripts.utterances.values():
        if not utterance.is_delayed:
            yield from _check_effects_during_speech(analysis, utterance, effects)
            yield from _check_effects_during_endpointing(analysis, utterance, effects)
    yield from _check_write_delay(analysis)
    yield from _check_turn_count(analysis)
    yield from _check_turn_order(analysis)
    yield from _check_history_snapshots(analysis)


def _index_visible_effects(analysis: CallAnalysis) -> Timeline[_Effect]:
    record = analysis.record
    effects = [
        (source.start_ms, f"{source} started")
        for source in analysis.speech.played_sources
        if source.clauses[0].start_index == 0 and not source.may_continue_previous
    ]
    effects += ((time_ms, "on_turn fired") for time_ms, _ in record.turns)
    # An uninterruptible goodbye ends the caller's turn and plays over them, until the transport responds.
    attempt_end_times = index_times(analysis.usage, (attempt.end_ms for attempt in record.end_attempts))
    goodbye_spans = index_spans(
        (end_request.time_ms, attempt_end_times.get_time_after(end_request.time_ms))
        for end_request in record.end_requests
        if end_request.is_uninterruptible
    )
    effects = [
        (time_ms, description)
        for time_ms, description in effects
        if not goodbye_spans.has_overlapping(time_ms, time_ms)
    ]
    effects += ((run.start, f"{run.tool.name} started") for run in analysis.tool_calls.side_effect_runs)
    return Timeline(analysis.usage, effects, lambda effect: effect[0])


def _check_effects_during_speech(
    analysis: CallAnalysis, utterance: UserUtterance, effects: Timeline[_Effect]
) -> Iterator[str]:
    start_ms = utterance.speech.start_ms
    end_ms = min(utterance.speech.end_ms, analysis.user.get_hold_end(utterance))
    for time_ms, description in effects.iter_between(start_ms, end_ms):
        if start_ms < time_ms < end_ms and not analysis.usage.allow(VAD_LATENCY, time_ms - start_ms):
            yield f"{description} at {time_ms} ms, while the caller was speaking"


def _check_effects_during_endpointing(
    analysis: CallAnalysis, utterance: UserUtterance, effects: Timeline[_Effect]
) -> Iterator[str]:
    settings = analysis.settings
    speech = utterance.speech
    if not speech.start_ms < speech.end_ms < analysis.user.get_hold_end(utterance):
        return  # a transcript with no audio cannot be timed
    default_delay_ms = min(settings.finished_wait_ms, settings.neutral_wait_ms, settings.trailing_wait_ms)
    for time_ms, description in effects.iter_between(
        speech.end_ms, speech.end_ms + settings.finished_wait_ms
    ):
        delay_ms = min((default_delay_ms, *analysis.user.get_requested_delays(time_ms)))
        is_turn_open = (
            any(interruption.time_ms < time_ms for interruption in utterance.interruptions)
            and analysis.usage.is_before(time_ms, speech.end_ms + delay_ms)
            and not analysis.user.text_input_times.has_near(speech.start_ms, time_ms)
        )
        if is_turn_open:
            yield f"{description} at {time_ms} ms, before the caller's turn had ended"


def _check_write_delay(analysis: CallAnalysis) -> Iterator[str]:
    usage = analysis.usage
    runs = Timeline(usage, analysis.tool_calls.side_effect_runs, lambda run: run.start)
    delay_ms = analysis.settings.write_wait_ms
    for utterance in analysis.transcripts.utterances.values():
        speech = utterance.speech
        if utterance.is_delayed or speech.end_ms == speech.start_ms:
            continue
        for run in runs.iter_between(speech.start_ms, speech.end_ms + delay_ms):
            transcripts = [
                transcript
                for transcript in utterance.transcripts
                if usage.is_before(transcript.time_ms, run.start)
            ]
            if not transcripts or analysis.user.may_be_echo(transcripts[-1]):
                continue
            latest = transcripts[-1]
            is_turn = speech.end_ms < analysis.user.get_hold_end(utterance) and any(
                interruption.time_ms <= latest.time_ms for interruption in utterance.interruptions
            )
            last_word_ms = (
                speech.end_ms if is_turn else min(speech.end_ms, utterance.get_first_time(latest.text))
            )
            is_early = usage.is_before(run.start, last_word_ms + delay_ms)
            if is_early and not analysis.transcripts.may_join_earlier_utterance(latest):
                yield f"{run.tool.name} started at {run.start} ms, within write_wait_ms of {latest.text!r}"


def _check_turn_count(analysis: CallAnalysis) -> Iterator[str]:
    utterances = analysis.transcripts.list_transcribed_utterances()
    input_times = [*analysis.user.text_input_times]
    input_times += (utterance.transcripts[0].time_ms for utterance in utterances)
    if not _list_excess_turn_times(analysis, input_times):
        return
    input_times += (
        utterance.transcripts[0].time_ms
        for utterance in utterances
        if analysis.transcripts.may_be_split(utterance)
    )
    for time_ms in _list_excess_turn_times(analysis, input_times):
        yield f"on_turn fired at {time_ms} ms with no new turn"


def _list_excess_turn_times(analysis: CallAnalysis, input_times: list[float]) -> list[float]:
    """Return the time of each turn at which there had been more turns than `input_times`."""
    inputs = index_times(analysis.usage, input_times)
    turns = enumerate(analysis.user.turns.times, start=1)
    return [time_ms for turn_count, time_ms in turns if turn_count > inputs.count_until(time_ms)]


def _check_turn_order(analysis: CallAnalysis) -> Iterator[str]:
    """Input precedes each turn, and each turn precedes its reply."""
    user = analysis.user
    for previous_ms, time_ms in pairwise(user.turns.times):
        if not user.input_times.has_near(previous_ms, time_ms):
            yield f"on_turn fired at {previous_ms} ms and again at {time_ms} ms, with no input between"
    replies = Timeline(analysis.usage, analysis.speech.replies, lambda entry: entry[1].start_ms)
    for interruption in user.interruptions:
        request_ms = replies.get_time_after(interruption.time_ms)
        reply, _ = next(replies.iter_between(request_ms), (None, None))
        if not (reply and interruption.starts_utterance) or analysis.has_crashed_twice(interruption.time_ms):
            continue
        if analysis.usage.is_before(reply.start_ms, user.turns.get_next_time(interruption.time_ms)):
            yield f"{reply} started at {reply.start_ms} ms, before on_turn fired for {interruption.text!r}"


def _is_stored_backchannel(analysis: CallAnalysis, text: str, event_times: dict[str, list[int]]) -> bool:
    """A backchannel with slow interims may be stored in parts, such as "thank you" and "very much"."""
    if analysis.user.is_backchannel(text):
        return True
    for time_ms in event_times.get(text, ()):
        transcript = analysis.transcripts.timeline.get_latest(time_ms)
        if transcript and analysis.user.is_backchannel(transcript.text) and transcript.text.endswith(text):
            return True
    return False


def _check_history_snapshots(analysis: CallAnalysis) -> Iterator[str]:
    previous_history: Sequence[ChatMessage] = ()
    turn_indexes: list[int] = []
    backchannel_times: dict[str, list[int]] = {}
    for time_ms, event in analysis.index_events(Acknowledged):
        backchannel_times.setdefault(event.text, []).append(time_ms)
    for time_ms, history in analysis.record.history_snapshots:
        shared_count = count_shared_messages(previous_history, history)
        previous_history = history
        del turn_indexes[bisect_left(turn_indexes, shared_count) :]
        for index, message in enumerate(history[shared_count:], shared_count):
            if message.role == "user" and not _is_stored_backchannel(
                analysis, message.content, backchannel_times
            ):
                turn_indexes.append(index)
        committed_count = analysis.user.turns.count_until(time_ms + analysis.usage.tie_ms)
        if time_ms < analysis.end_ms and len(turn_indexes) > committed_count:
            text = history[turn_indexes[-1]].content
            yield f"the history contained {text!r} at {time_ms} ms, before its turn was committed"
