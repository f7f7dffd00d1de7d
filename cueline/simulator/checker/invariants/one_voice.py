"""One voice: one utterance plays at a time, and each of its words plays once and in order."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.speech_sources import SpeechSource
from cueline.simulator.checker.analysis.text import contains_tokens, tokenize
from cueline.simulator.checker.tolerances import CRASH_SENTENCE, OUTPUT_LAG


def check_one_voice(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `one voice` guarantee."""
    yield from _check_interleaving(analysis)
    for source in analysis.speech.played_sources:
        yield from _check_word_order(analysis, source)
    text_counts = Counter(source.tokens for source in analysis.speech.sources)
    for source in analysis.speech.sources:
        if source.kind == "say" and source.tokens and text_counts[source.tokens] == 1:
            yield from _check_say_priority(analysis, source)


def _check_interleaving(analysis: CallAnalysis) -> Iterator[str]:
    language = analysis.settings.language
    mid_utterance_phrases = f"{language.still_working} {language.trouble}"
    clauses = [
        clause
        for clause in analysis.speech.clauses
        if clause.source
        or (clause.is_builtin_phrase and not contains_tokens(mid_utterance_phrases, tokenize(clause.text)))
    ]
    last_start_times: dict[SpeechSource, float] = {}
    for source, group in groupby(clauses, key=lambda clause: clause.source):
        if source is None:
            continue
        start_times = [clause.start_ms for clause in group]
        resumed_ms = start_times[0]
        if source in last_start_times and not _may_restart(
            analysis, source, last_start_times[source], resumed_ms
        ):
            yield f"other speech was played in the middle of {source}, before {resumed_ms} ms"
        last_start_times[source] = start_times[-1]


def _may_restart(analysis: CallAnalysis, source: SpeechSource, start_ms: float, restart_ms: float) -> bool:
    """Fixed text resumes after a crash, and verbatim text is retried after a TTS failure."""
    if source.is_verbatim and any(analysis.iter_tts_failures(source, source.created_at_ms, restart_ms)):
        return True
    if source.kind == "reply":
        return False
    return analysis.crashes.has_near(start_ms, restart_ms) and analysis.usage.allow(CRASH_SENTENCE, 0)


def _check_word_order(analysis: CallAnalysis, source: SpeechSource) -> Iterator[str]:
    """After a clear, playout must resume at the first word that was not played in full."""
    played_count = 0
    sent_count = 0
    lost_ms = 0.0
    previous_word = None
    for clause in source.clauses:
        for word in clause.words:
            index = clause.get_token_index(word)
            follows_clear = previous_word is None or previous_word.cleared_ms != word.cleared_ms
            expected_index = played_count if follows_clear else sent_count
            previous_ms = previous_word.sent_ms if previous_word else source.created_at_ms
            may_be_lost_to_lag = index <= sent_count and lost_ms != 0
            if index > expected_index and not (
                may_be_lost_to_lag and analysis.usage.allow(OUTPUT_LAG, lost_ms)
            ):
                yield f"{source} skipped to {word.text!r} at {word.start_ms:.0f} ms"
                return
            if index < expected_index and not _may_restart(analysis, source, previous_ms, word.sent_ms):
                yield f"{word.text!r} of {source} was played again at {word.start_ms:.0f} ms"
                return
            if follows_clear:
                played_count = index
                lost_ms = 0
            if word.is_complete:
                played_count = clause.get_token_index(word, after=True)
            elif word.is_lost_to_lag:
                lost_ms += word.end_ms - word.start_ms
            sent_count = clause.get_token_index(word, after=word.is_due_in_full)
            previous_word = word


def _check_say_priority(analysis: CallAnalysis, source: SpeechSource) -> Iterator[str]:
    """The text of a `say()` must play before any reply that starts after it was queued."""
    if source.run and source.run.tool.kind == "read":
        return  # the text waits for a commit, which may never happen
    queued_ms = source.created_at_ms
    start_ms = source.start_ms if source.clauses else math.inf
    is_greeting = source.api_call is not None and source.api_call.is_greeting
    if is_greeting and analysis.activations and analysis.activations.get_next_time(0) <= start_ms:
        return  # the first agent was replaced before its greeting started
    reply, generation = next(analysis.speech.replies.iter_inside(queued_ms, start_ms), (None, None))
    if reply is None or generation is None:
        return
    interruptible_ms: float = queued_ms
    if analysis.user.may_have_open_turn(queued_ms) and not source.clauses:
        interruptible_ms = analysis.user.turns.get_time_before(queued_ms)
    if (
        analysis.may_be_interrupted(interruptible_ms, reply.start_ms)
        or analysis.shape_failures.has_near(queued_ms, reply.start_ms)
        or any(analysis.iter_tts_failures(source, queued_ms, reply.start_ms))
    ):
        return
    message = analysis.tool_calls.get_tool_message(source.run, generation) if source.run else None
    description = "the reply to a tool's result" if message and message.status != "running" else str(reply)
    yield f"{description} started at {reply.start_ms} ms, before {source}"
