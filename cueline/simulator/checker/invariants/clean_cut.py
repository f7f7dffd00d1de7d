"""Clean cut: speech and tool calls that were queued before an interruption do not proceed after it."""

from collections import Counter
from collections.abc import Iterator

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.speech_sources import Clause, SpeechSource
from cueline.simulator.checker.analysis.text import Tokens, contains_tokens, tokenize
from cueline.simulator.checker.tolerances import UNINTERRUPTIBLE_LAG


def check_clean_cut(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `clean cut` guarantee."""
    yield from _check_speech(analysis)
    for run, tool_call in analysis.tool_calls.by_run.items():
        interrupted_ms = next(
            analysis.interruption_times.iter_inside(tool_call.requested_ms, run.start), None
        )
        if interrupted_ms is not None:
            yield f"{run.tool.name} started at {run.start} ms, after the interruption at {interrupted_ms} ms"


def _check_speech(analysis: CallAnalysis) -> Iterator[str]:
    usage = analysis.usage
    sources = analysis.speech.sources
    say_counts = Counter(source.tokens for source in sources if source.api_call)
    uninterruptible_texts = {source.tokens for source in sources if _is_uninterruptible(source)}
    for clause in analysis.speech.clauses:
        source = clause.source
        if source and source.tokens in uninterruptible_texts and (source.api_call or source.end_request):
            continue
        start_ms = _get_interruptible_start(analysis, clause, say_counts)
        interrupted_ms = next(analysis.interruption_times.iter_inside(start_ms), None)
        last_word = clause.words[-1]
        end_ms = max(last_word.sent_ms, last_word.actual_end_ms)
        if interrupted_ms is None or not usage.is_before(interrupted_ms, end_ms):
            continue
        if _replaces_uninterruptible_speech(analysis, clause):
            continue
        if usage.is_before(interrupted_ms, last_word.sent_ms):
            yield f"{clause.text!r} reached the transport after the interruption at {interrupted_ms} ms"
        elif not (last_word.is_lagged and _precedes_uninterruptible_speech(analysis, clause, interrupted_ms)):
            yield f"{clause.text!r} was not cleared by the interruption at {interrupted_ms} ms"


def _is_uninterruptible(source: SpeechSource) -> bool:
    if source.api_call:
        return not source.api_call.interruptible
    return source.end_request is not None and source.end_request.is_uninterruptible


def _get_interruptible_start(analysis: CallAnalysis, clause: Clause, say_counts: Counter[Tokens]) -> float:
    """Return the time from which any interruption must drop `clause`."""
    source = clause.source
    if source is None:
        return clause.start_ms
    if source.generation:
        return source.generation.start_ms
    if source.api_call:
        awaits_commit = source.run is not None and source.run.tool.kind == "read"
        is_ambiguous = say_counts[source.tokens] > 1
        # Input that only extends an open turn is not a new interruption.
        may_wait = awaits_commit or is_ambiguous or analysis.user.may_have_open_turn(source.created_at_ms)
        return source.start_ms if may_wait else source.created_at_ms
    is_retried = any(analysis.iter_tts_failures(source, source.created_at_ms, clause.start_ms))
    if is_retried or analysis.crashes.has_near(source.start_ms, clause.start_ms):
        return clause.start_ms
    return source.start_ms


def _replaces_uninterruptible_speech(analysis: CallAnalysis, clause: Clause) -> bool:
    """The `trouble` phrase that ends an uninterruptible utterance is also uninterruptible."""
    if clause.source or not contains_tokens(analysis.settings.language.trouble, tokenize(clause.text)):
        return False
    return any(
        _is_uninterruptible(source) and analysis.has_recent_tts_failure(source, clause.start_ms)
        for source in analysis.speech.sources.iter_backward(clause.start_ms)
    )


def _precedes_uninterruptible_speech(analysis: CallAnalysis, clause: Clause, interrupted_ms: float) -> bool:
    has_uninterruptible_successor = any(
        later.source and _is_uninterruptible(later.source)
        for later in analysis.speech.clauses.iter_near(clause.start_ms, interrupted_ms)
    )
    duration_ms = clause.words[-1].end_ms - clause.words[0].start_ms
    return has_uninterruptible_successor and analysis.usage.allow(UNINTERRUPTIBLE_LAG, duration_ms)
