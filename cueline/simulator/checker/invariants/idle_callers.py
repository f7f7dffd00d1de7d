"""Idle callers: the idle prompt and the idle hang-up come only after the session was idle for the timeout."""

from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.text import tokenize


def check_idle_callers(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `idle callers` guarantee."""
    settings = analysis.settings
    if settings.idle_prompt_ms is not None:
        yield from _check_idle_phrase(analysis, settings.language.still_there, settings.idle_prompt_ms)
    if settings.idle_hang_up_ms is not None:
        yield from _check_idle_phrase(analysis, settings.language.goodbye, settings.idle_hang_up_ms)


def _check_idle_phrase(analysis: CallAnalysis, phrase: str, timeout_ms: int) -> Iterator[str]:
    has_other_source = any(tokenize(phrase) == source.tokens for source in analysis.speech.sources)
    if has_other_source:
        return
    syntheses = [
        synthesis
        for synthesis in analysis.record.syntheses
        if synthesis.source_text and phrase.startswith(synthesis.source_text)
    ]
    for previous, synthesis in zip((None, *syntheses), syntheses, strict=False):
        time_ms = synthesis.start_ms
        is_retry = previous and (previous.has_fault or analysis.crashes.has_near(previous.start_ms, time_ms))
        if not is_retry and _was_busy(analysis, time_ms - timeout_ms, time_ms):
            yield f"{phrase!r} was synthesized at {time_ms} ms, after less than {timeout_ms} ms of idle time"


def _was_busy(analysis: CallAnalysis, start_ms: float, end_ms: float) -> bool:
    spans = [*analysis.work_spans.iter_overlapping(start_ms, end_ms)]
    spans += analysis.playout_spans.iter_overlapping(start_ms, end_ms)
    for interruption in analysis.user.interruptions.iter_between(start_ms, end_ms):
        spans.append((interruption.time_ms, interruption.time_ms))
    return any(
        analysis.usage.is_before(span_start_ms, end_ms) and analysis.usage.is_before(start_ms, span_end_ms)
        for span_start_ms, span_end_ms in spans
    )
