"""Clean close: a session closes once, in bounded time and with the correct reason, and leaks nothing."""

from collections import Counter
from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.tolerances import CLOSE_CLEANUP


def check_clean_close(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `clean close` guarantee."""
    record = analysis.record
    if len(record.close_events) == 1:
        yield from _check_close_time(analysis)
        yield from _check_close_reason(analysis)
    else:
        yield f"expected one Closed event, got {len(record.close_events)}"
    if record.leaked_resources:
        yield f"the session leaked {', '.join(record.leaked_resources)}"
    yield from _check_crash_reports(analysis)
    yield from _check_activity_after_end(analysis)


def _check_close_time(analysis: CallAnalysis) -> Iterator[str]:
    record = analysis.record
    usage = analysis.usage
    closed_ms, _ = record.close_events[0]
    deadline_ms = analysis.end_ms + analysis.settings.close_ms
    end_times = [analysis.end_ms]
    for run in analysis.tool_calls.side_effect_runs:
        end_times.append(deadline_ms if run.end is None else min(run.end, deadline_ms))
    end_times += (min(attempt.end_ms, deadline_ms) for attempt in record.end_attempts)
    due_ms = max(end_times)
    # The last entries of a faulty journal get the same timeout as a running write.
    latest_ms = deadline_ms if record.get_faults("journal") else due_ms
    if usage.is_before(latest_ms, closed_ms) and not usage.allow(CLOSE_CLEANUP, closed_ms - latest_ms):
        yield f"the session closed late, at {closed_ms} ms instead of {due_ms:.0f} ms"
    elif usage.is_before(closed_ms, due_ms):
        yield f"the session closed early, at {closed_ms} ms instead of {due_ms:.0f} ms"


def _check_close_reason(analysis: CallAnalysis) -> Iterator[str]:
    _, event = analysis.record.close_events[0]
    if event.reason == "error":
        if analysis.fatal_crash_ms is None:
            yield "the session closed with an error, but had not exceeded the crash limit"
    elif (
        analysis.usage.is_before(analysis.end_ms, analysis.disconnect_ms) and not analysis.record.end_attempts
    ):
        yield f"the session exceeded the crash limit, but closed with the reason {event.reason!r}"


def _check_crash_reports(analysis: CallAnalysis) -> Iterator[str]:
    """Simultaneous crashes may share one error event."""
    crash_counts = Counter(analysis.crashes)
    report_counts = Counter[float]()
    for error_ms, error in analysis.record.errors:
        if error.source != "runtime":
            continue
        for crash_ms in analysis.crashes.iter_near(error_ms, error_ms):
            if report_counts[crash_ms] < crash_counts[crash_ms]:
                report_counts[crash_ms] += 1
                break
        else:
            yield f"the actors crashed at {error_ms} ms with no injected fault: {error.message}"
    for crash_ms in crash_counts:
        if not report_counts[crash_ms] and analysis.usage.is_before(crash_ms, analysis.end_ms):
            yield f"no error event reported the crash at {crash_ms} ms"


def _check_activity_after_end(analysis: CallAnalysis) -> Iterator[str]:
    record = analysis.record
    actions = [
        (transport_call.timestamp_ms, "audio was sent")
        for transport_call in record.transport_calls
        if transport_call.speech
    ]
    actions += ((attempt.start, "an LLM request was sent") for attempt in record.requests)
    actions += ((run.start, f"{run.tool.name} started") for run in record.runs)
    if not actions:
        return
    time_ms, description = max(actions)
    if analysis.usage.is_before(analysis.end_ms, time_ms):
        yield f"{description} at {time_ms} ms, after the session ended at {analysis.end_ms:.0f} ms"
