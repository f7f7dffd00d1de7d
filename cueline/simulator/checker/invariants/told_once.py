"""Told once: each tool result is reported promptly in one reply, and no reply is played without a cause."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Span, Timeline, format_span, index_times
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.analysis.speech_sources import Clause, SpeechSource
from cueline.simulator.checker.analysis.text import tokenize
from cueline.simulator.checker.analysis.tool_calls import RequestedToolCall
from cueline.simulator.checker.documented_limits import REPORT_RETRY_COUNT
from cueline.simulator.checker.record import ObservedToolRun


def check_told_once(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `told once` guarantee."""
    if not analysis.record.is_scripted:
        return
    yield from _check_reports(analysis)
    yield from _check_reply_causes(analysis)
    yield from _check_backchannels(analysis)


def _check_reports(analysis: CallAnalysis) -> Iterator[str]:
    greetings = {source.activation: source for source in analysis.speech.sources if source.activation}
    for run, tool_call in analysis.tool_calls.by_run.items():
        batch_runs = [sibling.run for sibling in tool_call.batch if sibling.run]
        greeting = greetings.get(run.handoff) if run.handoff and not run.needs_report else None
        is_silent = run.verbatim_text == "" or (run.end_request and not run.needs_report)
        for result_ms in (run.result_ms, run.late_result_ms):
            if result_ms is not None and not (is_silent and result_ms == run.end):
                due_ms = max(result_ms, *(batch_run.result_ms for batch_run in batch_runs))
                yield from _check_report_delay(analysis, run, tool_call, greeting, due_ms)
        needs_llm_reply = all(
            batch_run.verbatim_text is None and batch_run.needs_report for batch_run in batch_runs
        )
        if needs_llm_reply and len(batch_runs) == len(tool_call.batch):
            yield from _check_interrupted_report(analysis, run, batch_runs)


def _check_report_delay(
    analysis: CallAnalysis,
    run: ObservedToolRun,
    tool_call: RequestedToolCall,
    greeting: SpeechSource | None,
    due_ms: float,
) -> Iterator[str]:
    end_ms = analysis.end_ms
    if run.verbatim_text == "":
        end_ms = min(end_ms, run.end or 0)
    if greeting:
        end_ms = min(end_ms, greeting.start_ms if greeting.clauses else _get_drop_time(analysis, greeting))
    for clause in analysis.speech.clauses.iter_between(due_ms - analysis.usage.tie_ms, end_ms):
        if clause.source and _may_report_result(analysis, clause.source, due_ms):
            end_ms = clause.start_ms
            break
    # After its last retry, the report is deferred to the next reply.
    error_times = analysis.provider_errors.iter_between(due_ms, end_ms)
    end_ms = next(islice(error_times, REPORT_RETRY_COUNT, None), end_ms)
    if gap := analysis.find_idle_gap(due_ms, end_ms, _list_busy_spans(analysis, tool_call, due_ms, end_ms)):
        yield f"the result of {run.tool.name} was unreported while the agent was idle {format_span(*gap)}"


def _may_report_result(analysis: CallAnalysis, source: SpeechSource, result_ms: float) -> bool:
    if source.is_verbatim:
        return True
    generation = source.generation
    return generation is not None and not analysis.usage.is_before(generation.start_ms, result_ms)


def _get_drop_time(analysis: CallAnalysis, greeting: SpeechSource) -> float:
    """Return when an unplayed `greeting` was first allowed to be dropped. A greeting is not retried."""
    start_ms = greeting.created_at_ms
    activations = analysis.activations.iter_between(start_ms)
    replacement_times = (
        activation.time_ms for activation in activations if activation is not greeting.activation
    )
    failures = analysis.iter_tts_failures(greeting, start_ms, math.inf)
    end_times = (synthesis.end_ms or math.inf for synthesis in failures)
    failure_times = (time_ms for time_ms in end_times if analysis.has_recent_tts_failure(greeting, time_ms))
    return min(
        next(failure_times, math.inf),
        next(replacement_times, math.inf),
        next(analysis.silence_requests.iter_near(start_ms), math.inf),
    )


def _list_busy_spans(
    analysis: CallAnalysis, tool_call: RequestedToolCall, start_ms: float, end_ms: float
) -> list[Span]:
    """Return the spans during which the report of `tool_call` is allowed to wait."""
    spans: list[Span] = [*analysis.tool_queue_spans.iter_overlapping(start_ms, end_ms)]
    for run in analysis.runs.iter_overlapping(start_ms, end_ms):
        other = analysis.tool_calls.by_run.get(run)
        # The report waits for the rest of its batch, and for a further tool call that the LLM responded with.
        if (
            other is None
            or other.batch is tool_call.batch
            or not analysis.usage.is_before(other.requested_ms, start_ms)
        ):
            spans.append((run.start, run.result_ms))
    on_enter_timeout_ms = analysis.settings.prepare_ms
    for activation in analysis.activations.iter_between(start_ms - on_enter_timeout_ms, end_ms):
        spans.append((activation.time_ms, activation.time_ms + on_enter_timeout_ms))
    for time_ms in analysis.silence_requests.iter_near(start_ms, end_ms):
        spans.append((time_ms, analysis.user.interruptions.get_time_after(time_ms)))
    return spans


def _check_interrupted_report(
    analysis: CallAnalysis, run: ObservedToolRun, batch_runs: list[ObservedToolRun]
) -> Iterator[str]:
    """If the reply that reports `run` is interrupted, the next request must mark the result as unreported."""
    if any(batch_run.late_result_ms is not None for batch_run in batch_runs):
        return

    def has_all_results(generation: Generation) -> bool:
        messages = (analysis.tool_calls.get_tool_message(batch_run, generation) for batch_run in batch_runs)
        return all(message and message.status != "running" for message in messages)

    replies = analysis.speech.replies.iter_between(run.result_ms)
    reply = next((reply for reply, generation in replies if has_all_results(generation)), None)
    if reply is None or reply.is_complete:
        return
    played_sources = analysis.speech.played_sources
    interrupted_ms = next(analysis.interruption_times.iter_inside(reply.start_ms), None)
    if interrupted_ms is None or played_sources.get_time_after(reply.start_ms) <= interrupted_ms:
        return
    if any(source.is_verbatim for source in played_sources.iter_between(run.result_ms, reply.start_ms)):
        return
    if analysis.crashes.has_near(reply.start_ms, interrupted_ms):
        return  # after a crash the report is pending again, and needs no marker
    next_generation = _find_generation_after(analysis, interrupted_ms)
    if next_generation is None:
        return
    request_ms = next_generation.start_ms
    if analysis.provider_errors.get_next_time(interrupted_ms) <= request_ms:
        return  # the reply whose request had the marker failed, and will be retried
    stored_message = analysis.tool_calls.get_stored_message(analysis.tool_calls.by_run[run])
    if stored_message and analysis.tool_calls.get_tool_message(run, next_generation) == stored_message:
        yield (
            f"{reply} was interrupted,"
            f" but the request at {request_ms} ms showed the result of {run.tool.name} as reported"
        )


def _find_generation_after(analysis: CallAnalysis, time_ms: float) -> Generation | None:
    """A generation that starts within the tie of `time_ms` counts only if its reply was played."""
    for generation in analysis.generations.iter_near(time_ms):
        if (
            analysis.usage.is_before(time_ms, generation.start_ms)
            or generation in analysis.speech.reply_by_generation
        ):
            return generation
    return None


def _check_reply_causes(analysis: CallAnalysis) -> Iterator[str]:
    cause_times = _index_reply_causes(analysis)
    for (previous_reply, previous_generation), (reply, generation) in pairwise(analysis.speech.replies):
        if previous_reply.is_complete and not _has_cause(
            analysis, cause_times, previous_generation, generation
        ):
            yield f"{reply} started at {reply.start_ms} ms with no new input or tool result"


def _index_reply_causes(analysis: CallAnalysis) -> Timeline[float]:
    record = analysis.record
    times = [*analysis.user.input_times, *analysis.result_times, *analysis.crashes]
    times += (attempt.end_ms for attempt in record.end_attempts)
    if any(run.end_request and run.end_request.transfer_target for run in record.runs):
        times += (fault.end_ms for fault in record.get_faults("journal"))  # the transfer may have failed
    for api_call in record.get_api_calls("reply"):
        if api_call.run is None or api_call.run.result_ms < api_call.time_ms:
            times.append(api_call.time_ms)
    for wait in record.input_waits:
        times += (wait.start_ms, wait.end_ms)
    return index_times(analysis.usage, times)


def _has_cause(
    analysis: CallAnalysis, cause_times: Timeline[float], previous: Generation, current: Generation
) -> bool:
    tool_calls = analysis.tool_calls
    if tool_calls.by_generation[previous] or not previous.is_finished:
        return True
    if cause_times.has_near(previous.start_ms, current.start_ms):
        return True
    for generation in tool_calls.generations[previous.index + 1 : current.index + 1]:
        for tool_call_id in generation.changed_ids:
            old_message = tool_calls.requests.get_tool_message(tool_call_id, previous)
            new_message = tool_calls.requests.get_tool_message(tool_call_id, current)
            if old_message and new_message and old_message.status != new_message.status:
                return True
    # If a reply between the two failed, its report is pending again.
    return analysis.provider_errors.has_near(previous.start_ms, current.start_ms)


def _check_backchannels(analysis: CallAnalysis) -> Iterator[str]:
    """A backchannel during a write must not become a turn, unless it answers a question."""
    phrases = {tokenize(phrase) for phrase in analysis.settings.language.backchannels}
    for (previous_ms, _), (turn_ms, text) in pairwise([(0, ""), *analysis.user.turns]):
        tokens = tokenize(text)
        if tokens not in phrases:
            continue
        transcripts = [
            transcript
            for transcript in analysis.transcripts.timeline.iter_near(previous_ms, turn_ms)
            if transcript.time_ms <= turn_ms
        ]
        if not transcripts or analysis.user.text_input_times.has_near(previous_ms, turn_ms):
            continue
        prefixes = (tokenize(transcript.text) for transcript in transcripts)
        if any(prefix != tokens[: len(prefix)] for prefix in prefixes):
            continue
        start_ms = min(transcript.speech.start_ms for transcript in transcripts)
        end_ms = transcripts[-1].time_ms
        is_answer = any(map(_is_question, analysis.speech.clauses.iter_between(previous_ms, turn_ms)))
        is_during_write = any(
            run.tool.kind != "read"
            and run.start < start_ms
            and end_ms < run.result_ms
            and not run.input_waits
            for run in analysis.runs.iter_overlapping(start_ms, start_ms)
        )
        if is_during_write and not is_answer:
            yield f"the backchannel {text!r} became a turn at {turn_ms} ms, while a tool was running"


def _is_question(clause: Clause) -> bool:
    api_call = clause.source.api_call if clause.source else None
    return "?" in clause.text or (api_call is not None and "?" in api_call.text)
