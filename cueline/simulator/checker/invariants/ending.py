"""Ending: a hang-up or transfer happens only on request, promptly, and after the goodbye has been played."""

import math
from collections.abc import Iterator

from cueline.messages.tool_status import parse_status
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Span, format_span
from cueline.simulator.checker.analysis.playout import WordPlayout
from cueline.simulator.checker.analysis.speech_sources import SpeechSource
from cueline.simulator.checker.analysis.text import contains_tokens, find_first_missing, tokenize
from cueline.simulator.checker.documented_limits import ANSWER_TIMEOUT_MS
from cueline.simulator.checker.record import EndCallAttempt, EndCallRequest
from cueline.simulator.checker.tolerances import CRASH_SENTENCE, GOODBYE_LAG


def check_ending(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `ending` guarantee."""
    record = analysis.record
    if not record.is_scripted:
        return
    for previous, attempt in zip((None, *record.end_attempts), record.end_attempts, strict=False):
        action = "transferred" if attempt.transfer_target else "hung up"
        description = f"the phone call was {action} at {attempt.start_ms} ms"
        if previous and (previous.succeeded or previous.end_ms > attempt.start_ms):
            yield f"{description}, although an earlier attempt had succeeded or was in progress"
        if problem := _find_attempt_problem(analysis, attempt):
            yield f"{description}, although {problem}"
    transfer_target = record.transferred_to
    for _, event in record.close_events:
        if (event.reason == "transferred") != (transfer_target is not None):
            yield f"the close reason was {event.reason!r}, but the transfer target was {transfer_target}"
    yield from _check_failed_transfers(analysis)
    run_start_times = {run.end_request: run.start for run in record.runs if run.end_request}
    for end_request in record.end_requests:
        yield from _check_end_delay(
            analysis, end_request, run_start_times.get(end_request, end_request.time_ms)
        )


def _find_attempt_problem(analysis: CallAnalysis, attempt: EndCallAttempt) -> str | None:
    """Return None if any request justifies `attempt`, or else the problem with the first candidate."""
    first_problem = None
    for end_request in _iter_end_requests(analysis, attempt):
        problem = _find_unmet_precondition(analysis, end_request, attempt.start_ms)
        if problem is None:
            return None
        first_problem = first_problem or problem
    return first_problem or "that had not been requested"


def _iter_end_requests(analysis: CallAnalysis, attempt: EndCallAttempt) -> Iterator[EndCallRequest]:
    """Yield the explicit requests that may have caused `attempt`, then the idle ones, each latest first."""
    record = analysis.record
    for end_request in reversed(record.end_requests):
        if end_request.transfer_target == attempt.transfer_target and end_request.time_ms <= attempt.start_ms:
            yield end_request
    if analysis.settings.idle_hang_up_ms is None or attempt.transfer_target:
        return
    goodbye = analysis.settings.language.goodbye
    for synthesis in reversed(record.syntheses):
        if synthesis.start_ms <= attempt.start_ms and synthesis.source_text in goodbye:
            # An idle hang-up proceeds even if a crash drops its goodbye.
            has_crashed = analysis.crashes.has_near(synthesis.start_ms, attempt.start_ms)
            yield EndCallRequest(
                time_ms=synthesis.start_ms, transfer_target="", goodbye="" if has_crashed else goodbye
            )


def _find_unmet_precondition(
    analysis: CallAnalysis, end_request: EndCallRequest, attempt_ms: int
) -> str | None:
    usage = analysis.usage
    goodbye = SpeechSource("goodbye", tokenize(end_request.goodbye), end_request.time_ms)
    played_tokens = _iter_played_tokens(analysis, end_request.time_ms, attempt_ms)
    is_played = find_first_missing(goodbye.tokens, played_tokens) is None
    if not (is_played or analysis.has_recent_tts_failure(goodbye, attempt_ms)):
        return "the goodbye had not been played in full"
    if end_request.is_uninterruptible:
        return None
    queued_words = analysis.queued_words.iter_overlapping(attempt_ms, attempt_ms)
    if any(usage.is_inside(word.sent_ms, attempt_ms, word.end_ms) for word in queued_words):
        return "the agent was still speaking"
    work_spans = analysis.work_spans.iter_overlapping(attempt_ms, attempt_ms)
    if any(usage.is_inside(start_ms, attempt_ms, end_ms) for start_ms, end_ms in work_spans):
        return "an LLM request or a write was still running"
    for interruption in analysis.user.interruptions.iter_inside(end_request.time_ms, attempt_ms):
        before_input_ms = interruption.time_ms - 2 * usage.tie_ms
        if interruption.starts_utterance and not analysis.user.may_have_open_turn(before_input_ms):
            return "the caller had spoken since the request"
    return None


def _iter_played_tokens(analysis: CallAnalysis, start_ms: int, end_ms: int) -> Iterator[str]:
    for clause in analysis.speech.clauses.iter_between(start_ms, end_ms):
        last_word = clause.words[-1]
        if last_word.ends_synthesis and _counts_as_played(analysis, last_word, end_ms):
            yield from tokenize(clause.text)


def _counts_as_played(analysis: CallAnalysis, word: WordPlayout, time_ms: int) -> bool:
    usage = analysis.usage
    if word.is_complete and not usage.is_before(time_ms, word.actual_end_ms):
        return True
    if analysis.crashes.has_near(word.start_ms, word.actual_end_ms):
        return usage.allow(CRASH_SENTENCE, 0)
    has_timed_out = word.end_ms + GOODBYE_LAG.bound_ms <= time_ms
    return word.is_due_in_full and has_timed_out and usage.allow(GOODBYE_LAG, 0)


def _check_failed_transfers(analysis: CallAnalysis) -> Iterator[str]:
    """Only a refusal proves that a transfer had no effect. After any other fault its status is unknown."""
    fault_kinds = {fault.start_ms: fault.kind for fault in analysis.record.get_faults("line")}
    for attempt in analysis.record.end_attempts:
        if attempt.succeeded or not attempt.transfer_target or attempt.start_ms not in fault_kinds:
            continue
        generation = next(analysis.generations.iter_between(attempt.end_ms), None)
        if generation is None or analysis.may_be_interrupted(attempt.end_ms, generation.start_ms):
            continue
        if analysis.crashes.has_near(attempt.end_ms, generation.start_ms):
            continue
        is_shown_as_unknown = any(
            parse_status(line) == "unknown"
            for message in generation.messages[-1:]
            if message.role == "system"
            for line in message.content.splitlines()
        )
        was_refused = fault_kinds[attempt.start_ms] == "refusal"
        if is_shown_as_unknown == was_refused:
            status = "unknown" if is_shown_as_unknown else "known"
            yield f"the request at {generation.start_ms} ms showed the result of a transfer as {status}"


def _check_end_delay(
    analysis: CallAnalysis, end_request: EndCallRequest, cancellable_ms: float
) -> Iterator[str]:
    """User input or `interrupt()` after `cancellable_ms` cancels an interruptible `end_request`."""
    start_ms = end_request.time_ms
    attempt_times = (
        attempt.start_ms for attempt in analysis.record.end_attempts if attempt.end_ms >= start_ms
    )
    end_ms = min(analysis.end_ms, next(attempt_times, analysis.end_ms))
    busy_spans: list[Span] = []
    if not end_request.is_uninterruptible:
        if end_request.transfer_target:  # a turn that has been answered does not cancel a transfer
            cancellable_ms = max(cancellable_ms, analysis.speech.replies.get_time_before(start_ms))
        for cancellations in (analysis.user.input_times, analysis.silence_requests):
            end_ms = min(end_ms, next(cancellations.iter_near(cancellable_ms), end_ms))
        if end_request.transfer_target:
            end_ms = min(end_ms, _find_repeat_request(analysis, start_ms, end_ms))
        end_ms = min(end_ms, _find_replacement(analysis, end_request))
        busy_spans += analysis.transcripts.final_waits.iter_overlapping(start_ms, end_ms)
        turn_ms = analysis.user.turns.get_time_before(cancellable_ms)
        busy_spans += _list_confirmation_waits(analysis, turn_ms, end_ms)
    if end_request.transfer_target and any(run.end_request is end_request for run in analysis.record.runs):
        # docs/journal.md: a tool's transfer waits for the journal, and fails if it cannot be written.
        for fault in analysis.record.get_faults("journal"):
            if fault.end_ms >= start_ms:
                end_ms = min(end_ms, max(start_ms, fault.start_ms))
    busy_spans += ((run.start, run.result_ms) for run in analysis.runs.iter_overlapping(start_ms, end_ms))
    busy_spans += analysis.tool_queue_spans.iter_overlapping(start_ms, end_ms)
    if gap := analysis.find_idle_gap(start_ms, end_ms, busy_spans):
        yield f"a hang-up or transfer was pending, but the agent was idle {format_span(*gap)}"


def _find_replacement(analysis: CallAnalysis, end_request: EndCallRequest) -> float:
    """Return when a request with another target replaced `end_request`, or infinity if none did."""
    for other in analysis.record.end_requests:
        if other.time_ms > end_request.time_ms and other.transfer_target != end_request.transfer_target:
            return other.time_ms
    return math.inf


def _find_repeat_request(analysis: CallAnalysis, start_ms: float, end_ms: float) -> float:
    """Return when the caller was asked to repeat, which cancels a transfer, or infinity if they were not."""
    phrase = analysis.settings.language.please_repeat
    for clause in analysis.speech.clauses.iter_between(start_ms, end_ms):
        if clause.source is None and contains_tokens(phrase, tokenize(clause.text)):
            return clause.start_ms
    return math.inf


def _list_confirmation_waits(analysis: CallAnalysis, start_ms: float, end_ms: float) -> list[Span]:
    """The timeout for the answer to a confirmation prompt restarts after each word that the agent plays."""
    for source in analysis.speech.played_sources.iter_between(start_ms, end_ms):
        if source.kind == "confirmation prompt":
            spans = analysis.playout_spans.iter_overlapping(source.end_ms, end_ms)
            return [(word_end_ms, word_end_ms + ANSWER_TIMEOUT_MS) for _, word_end_ms in spans]
    return []
