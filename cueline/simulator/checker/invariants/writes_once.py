"""Writes once: a tool with side effects does not run twice unless the LLM explicitly requests that."""

from collections import Counter
from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.intervals import Intervals, Span, Timeline, index_spans, index_times
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.documented_limits import MAX_REFUSED_STEPS
from cueline.simulator.checker.invariants.duplicates import check_duplicates


def check_writes_once(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `writes once` guarantee."""
    yield from _check_run_preconditions(analysis)
    key_counts = Counter(
        run.idempotency_key for run in analysis.tool_calls.side_effect_runs if run.idempotency_key
    )
    for key, run_count in key_counts.items():
        if run_count > 1:
            yield f"{run_count} runs had the idempotency key {key}"
    yield from check_duplicates(analysis)
    yield from _check_false_successes(analysis)
    yield from _check_tool_step_limit(analysis)


def _check_run_preconditions(analysis: CallAnalysis) -> Iterator[str]:
    """Each run needs its own tool call, and a write needs its intent in the journal."""
    has_journal = analysis.record.appends is not None
    appends = (append for append in analysis.record.appends or () if append.is_stored)
    stored_appends = Timeline(analysis.usage, appends, lambda append: append.start_ms)
    for run in analysis.tool_calls.side_effect_runs:
        description = f"{run.tool.name} ran at {run.start} ms"
        tool_call = analysis.tool_calls.by_run.get(run)
        if tool_call is None:
            yield f"{description} with {run.args}, more often than the LLM requested it"
            continue
        if not tool_call.generation.allows_tool_calls:
            yield f"{description}, from a request that disabled tool calls"
        if run.tool.kind == "write" and has_journal:
            candidates = stored_appends.iter_between(tool_call.emitted_ms, run.start)
            if not any(append.end_ms is not None and append.end_ms <= run.start for append in candidates):
                yield f"{description}, before the journal had stored its intent"


def _check_false_successes(analysis: CallAnalysis) -> Iterator[str]:
    tool_calls = analysis.tool_calls
    observed_tool_names = {run.tool.name for run in tool_calls.side_effect_runs}
    for tool_call_id, message in tool_calls.stored_messages.items():
        tool_call = tool_calls.by_id.get(tool_call_id)
        if tool_call is None or tool_call.name not in observed_tool_names:
            continue
        if tool_call.run is None and message.status == "done":
            yield f"a call of {tool_call.name} never ran, but is stored as done with {message.content!r}"


def _check_tool_step_limit(analysis: CallAnalysis) -> Iterator[str]:
    """A step whose tool calls were all refused does not count. A refusal in the last step allows one more."""
    tool_calls = analysis.tool_calls
    steps = [
        generation
        for generation, batch in tool_calls.by_generation.items()
        if generation.allows_tool_calls and any(map(tool_calls.get_stored_message, batch))
    ]
    if len(steps) <= MAX_REFUSED_STEPS or not analysis.record.is_scripted:
        return
    resets = _index_step_count_resets(analysis)
    progress_times = [*analysis.result_times, *analysis.agent_changes]
    progress_times += (run.start for run in analysis.record.runs)
    progress = index_times(analysis.usage, progress_times)
    counted_steps: list[Generation] = []
    refused_steps: list[Generation] = []
    max_steps = analysis.settings.max_rounds
    for step in steps:
        batch = tool_calls.by_generation[step]
        if all(tool_call.is_refused for tool_call in batch):
            refused_steps.append(step)
            if len(refused_steps) > MAX_REFUSED_STEPS:
                span = (refused_steps[-1 - MAX_REFUSED_STEPS].start_ms, step.end_ms)
                if not (resets.has_overlapping(*span) or progress.has_near(*span)):
                    yield f"tools were enabled at {step.start_ms} ms, after {MAX_REFUSED_STEPS} refusals"
        else:
            refused_steps.clear()
            counted_steps.append(step)
            if len(counted_steps) > max_steps:
                span = (counted_steps[-1 - max_steps].start_ms, step.end_ms)
                if not resets.has_overlapping(*span):
                    yield f"the tool loop exceeded {max_steps} steps at {step.start_ms} ms"
        max_steps = analysis.settings.max_rounds
        if any(tool_call.is_refused for tool_call in batch):
            max_steps += 1


def _index_step_count_resets(analysis: CallAnalysis) -> Intervals[Span]:
    record = analysis.record
    spans: list[Span] = [
        (reply.start_ms, reply.end_ms)
        for reply, generation in analysis.speech.replies
        if not (analysis.tool_calls.by_generation[generation] and generation.allows_tool_calls)
    ]
    times = [*analysis.user.input_times, *analysis.silence_requests, *analysis.crashes]
    # A session method other than a tool's `say()` may drop the draft, and its step count with it.
    times += (api_call.time_ms for api_call in record.api_calls if api_call.kind != "say" or not api_call.run)
    times += (attempt.end_ms for attempt in record.end_attempts)  # a failed transfer must be reported
    spans += ((time_ms, time_ms) for time_ms in times)
    return index_spans(spans)
