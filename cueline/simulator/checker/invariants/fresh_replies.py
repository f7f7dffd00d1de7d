"""Fresh replies: no sentence and no write starts from a stale LLM request."""

import math
from collections.abc import Iterator
from itertools import pairwise

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Timeline, index_times
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.analysis.speech_sources import Clause, SpeechSource
from cueline.simulator.checker.analysis.text import ends_sentence
from cueline.simulator.checker.record import ObservedToolRun
from cueline.simulator.checker.tolerances import IDLE_GAP


def check_fresh_replies(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `fresh replies` guarantee."""
    yield from _check_omitted_tool_calls(analysis)
    late_runs = [run for run in analysis.tool_calls.by_run if run.late_result_ms is not None]
    late_results = Timeline(analysis.usage, late_runs, lambda run: run.late_result_ms or 0)
    yield from _check_writes(analysis, late_results)
    yield from _check_replies(analysis, late_results)


def _check_writes(analysis: CallAnalysis, late_results: Timeline[ObservedToolRun]) -> Iterator[str]:
    for tool_call in analysis.tool_calls.admitted:
        if tool_call.run and not tool_call.unconfirmed_original:
            results = _iter_missing_results(
                analysis, tool_call.generation, tool_call.admitted_ms, late_results
            )
            result_ms, tool_name = min(results, default=(math.inf, ""))
            if analysis.usage.is_before(result_ms, tool_call.admitted_ms):
                yield f"{tool_call.name} ran at {tool_call.run.start} ms without the result of {tool_name}"


def _check_replies(analysis: CallAnalysis, late_results: Timeline[ObservedToolRun]) -> Iterator[str]:
    for reply, generation in analysis.speech.replies:
        missing_results = [*_iter_missing_results(analysis, generation, reply.end_ms, late_results)]
        if missing_results:
            result_ms, tool_name = min(missing_results)
            for clause in _iter_sentence_starts(reply):
                if analysis.usage.is_before(result_ms, clause.start_ms):
                    yield f"{clause.text!r} started at {clause.start_ms} ms without the result of {tool_name}"
        elif not reply.is_complete and _has_stopped_without_cause(analysis, reply, generation, late_results):
            yield f"{reply} stopped at {reply.end_ms:.0f} ms with no interruption, failure or new tool result"


def _check_omitted_tool_calls(analysis: CallAnalysis) -> Iterator[str]:
    """A request may omit a tool call only in a long history, and only after its result has been reported."""
    replies_by_index = Timeline(analysis.usage, analysis.speech.replies, lambda entry: entry[1].index)
    sent_times = index_times(analysis.usage, (word.sent_ms for word in analysis.word_playouts))
    for run, tool_call in analysis.tool_calls.by_run.items():
        versions = analysis.tool_calls.requests.iter_versions(tool_call.id, tool_call.generation.index + 1)
        for message, first_generation, last_generation in versions:
            if message:
                continue
            for reply, generation in replies_by_index.iter_between(
                first_generation.index, last_generation.index
            ):
                if generation.start_ms > tool_call.requested_ms:
                    may_be_reported = _may_be_reported(run, generation.start_ms, sent_times)
                    if not (may_be_reported and analysis.may_exceed_context(generation.start_ms)):
                        yield f"the request for {reply} omitted a call of {run.tool.name}"
                    break


def _may_be_reported(run: ObservedToolRun, time_ms: int, sent_times: Timeline[float]) -> bool:
    if run.result_ms > time_ms:
        return False
    needs_reply = run.verbatim_text is None and run.needs_report
    return not needs_reply or sent_times.get_next_time(run.result_ms) < time_ms


def _iter_sentence_starts(reply: SpeechSource) -> Iterator[Clause]:
    """Yield the first clause of each sentence of `reply`, skipping clauses that were played again."""
    yield reply.clauses[0]
    max_index = 0
    for previous, clause in pairwise(reply.clauses):
        max_index = max(max_index, previous.start_index)
        last_word = previous.words[-1]
        if ends_sentence(last_word.text) and last_word.ends_synthesis and clause.start_index > max_index:
            yield clause


def _iter_missing_results(
    analysis: CallAnalysis, generation: Generation, end_ms: float, late_results: Timeline[ObservedToolRun]
) -> Iterator[tuple[float, str]]:
    """Yield the time and the tool name of each result that the request of `generation` lacked."""
    for tool_call_id in generation.running_ids:
        tool_call = analysis.tool_calls.by_id.get(tool_call_id)
        if tool_call is None:
            continue
        if tool_call.run:
            yield tool_call.run.result_ms, tool_call.name
            continue
        read_result_times = [
            run.result_ms
            for run in analysis.runs.iter_overlapping(generation.start_ms, generation.start_ms)
            if run.tool.kind == "read" and not run.tool.after_speech
            if run.tool.name == tool_call.name and run.args == tool_call.arguments
        ]
        yield max(read_result_times, default=math.inf), tool_call.name
    for run in late_results.iter_near(generation.start_ms, end_ms):
        message = analysis.tool_calls.get_tool_message(run, generation)
        if message and message.status == "unknown":
            yield run.late_result_ms or 0, run.tool.name


def _has_stopped_without_cause(
    analysis: CallAnalysis,
    reply: SpeechSource,
    generation: Generation,
    late_results: Timeline[ObservedToolRun],
) -> bool:
    start_ms = generation.start_ms
    next_speech_ms = min(analysis.speech.played_sources.get_time_after(reply.start_ms), analysis.end_ms)
    if (
        generation.running_ids
        or analysis.may_be_interrupted(start_ms, reply.end_ms)
        or analysis.crashes.has_near(start_ms, reply.end_ms)
        or analysis.llm_failures.has_near(start_ms, generation.end_ms)
        or analysis.shape_failures.has_near(start_ms, next_speech_ms)
        or any(analysis.iter_tts_failures(reply, start_ms, next_speech_ms))
    ):
        return False
    # Playout may have been paused or starved since the last word, so a later event can still be the cause.
    idle_gap = analysis.find_idle_gap(reply.end_ms, next_speech_ms, busy_spans=[])
    end_ms = idle_gap[0] + IDLE_GAP.bound_ms if idle_gap else next_speech_ms
    if (
        analysis.may_be_interrupted(reply.end_ms, end_ms)
        or analysis.crashes.has_near(reply.end_ms, end_ms)
        or late_results.has_near(start_ms, end_ms)
    ):
        return False
    return idle_gap is not None or next_speech_ms < analysis.end_ms
