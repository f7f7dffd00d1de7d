"""No dead air: audio follows each turn within a deadline, and plays at intervals while a tool runs."""

import math
from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis, get_synthesis_span
from cueline.simulator.checker.analysis.intervals import (
    Intervals,
    Span,
    Timeline,
    find_gaps,
    format_span,
    index_spans,
    index_times,
)
from cueline.simulator.checker.analysis.text import tokenize
from cueline.simulator.checker.documented_limits import (
    PROGRESS_INTERVAL_MS,
    REPLY_DEADLINE_MS,
    WORDLESS_HOLD_MS,
)
from cueline.simulator.checker.tolerances import ERROR_DELAY


def check_no_dead_air(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `no dead air` guarantee."""
    if not analysis.record.is_scripted:
        return
    outages = _index_tts_outages(analysis)
    yield from _check_silence_after_turns(analysis, outages)
    yield from _check_silence_during_runs(analysis, outages)


def _check_silence_after_turns(analysis: CallAnalysis, outages: Intervals[Span]) -> Iterator[str]:
    response_times = _index_response_times(analysis)
    max_silence_ms = max(REPLY_DEADLINE_MS, analysis.settings.filler_ms + WORDLESS_HOLD_MS)
    for input_ms in analysis.user.interruptions.times:
        response_ms = min(next(response_times.iter_near(input_ms), math.inf), analysis.end_ms)
        endpointing_spans = analysis.user.endpointing_spans.iter_overlapping(input_ms, response_ms)
        for start_ms, end_ms in find_gaps(input_ms, response_ms, endpointing_spans, max_silence_ms):
            if any(find_gaps(start_ms, end_ms, outages.iter_overlapping(start_ms, end_ms), max_silence_ms)):
                yield f"no audio was played {format_span(start_ms, end_ms)}, after the caller's turn"
            elif not analysis.usage.allow(ERROR_DELAY, end_ms - start_ms - max_silence_ms):
                yield f"the TTS was unavailable {format_span(start_ms, end_ms)}, with no error event"


def _check_silence_during_runs(analysis: CallAnalysis, outages: Intervals[Span]) -> Iterator[str]:
    max_silence_ms = max(PROGRESS_INTERVAL_MS, analysis.settings.still_working_ms + WORDLESS_HOLD_MS)
    for run in analysis.record.runs:
        end_ms = min(run.result_ms, analysis.end_ms)
        if end_ms - run.start <= max_silence_ms:
            continue
        silence_requests = analysis.silence_requests.iter_between(run.start, end_ms)
        covered_spans: list[Span] = [(time_ms, time_ms) for time_ms in silence_requests]
        covered_spans += ((wait.start_ms, wait.end_ms) for wait in run.input_waits)
        for intervals in (analysis.playout_spans, analysis.user.endpointing_spans, outages):
            covered_spans += intervals.iter_overlapping(run.start, end_ms)
        for gap in find_gaps(run.start, end_ms, covered_spans, max_silence_ms):
            yield f"no audio was played {format_span(*gap)}, while {run.tool.name} was running"


def _index_response_times(analysis: CallAnalysis) -> Timeline[float]:
    """Return when audio played, silence was requested, or an error event reported a real TTS failure."""
    record = analysis.record
    times = [*(word.start_ms for word in analysis.word_playouts), *analysis.silence_requests]
    silent_tool_names = {run.tool.name for run in record.runs if run.verbatim_text == "" or run.end_request}
    for tool_call in analysis.tool_calls.by_id.values():  # a read's result may be used long after its run
        if tool_call.name in silent_tool_names:
            times += (time_ms for time_ms, change in tool_call.state_changes if change.verbatim_text == "")
    for time_ms, error in record.errors:
        if error.source == "tts" and analysis.failed_syntheses.has_near(time_ms, time_ms):
            times.append(time_ms)
    return index_times(analysis.usage, times)


def _index_tts_outages(analysis: CallAnalysis) -> Intervals[Span]:
    """Return when the TTS failed on built-in phrases. Once they are cached, TTS faults allow no silence."""
    phrase_suffixes = {tokenize(phrase)[-1:] for phrase in analysis.record.builtin_phrases}
    return index_spans(
        get_synthesis_span(synthesis)
        for synthesis in analysis.failed_syntheses
        if tokenize(synthesis.source_text)[-1:] in phrase_suffixes
    )
