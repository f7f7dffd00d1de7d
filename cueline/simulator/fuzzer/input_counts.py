"""Counts the difficult inputs that reached the runtime: speech, model output, tool calls and results."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from cueline.simulator.checker.analysis.text import find_tokens, tokenize
from cueline.simulator.checker.record import (
    ObservedToolRun,
    SessionRecord,
    TranscriptEvent,
    UserSpeechInterval,
)
from cueline.simulator.fakes.tool_calls import find_rejected_duplicates
from cueline.simulator.fuzzer.dialogues import CARD_NUMBERS
from cueline.simulator.fuzzer.results import STATUS_PREFIXES

_LONG_DELAY_MS = 2000
_OLD_SPEECH_MS = 5000
_HUGE_RESULT_CHARS = 8000
_MIN_SECRET_DIGITS = 4
_MIN_PHRASE_TOKENS = 3
_LONE_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_MARKUP_PATTERNS = {
    "reasoning_block": re.compile("<think"),
    "tool_call_text": re.compile("<tool_call>"),
    "ssml_tag": re.compile("<break|<emphasis"),
    "expression_tag": re.compile(r"\[\w+\]"),
    "numbered_menu": re.compile(r"\n2\. "),
    "star_code": re.compile(r"\*\d"),
}

INPUT_KINDS = (
    *("very_late_transcript", "reordered_transcript", "final_only_transcript", "misheard_argument"),
    *("duplicate_transcript", "unnumbered_duplicate_transcript"),
    *("cumulative_transcript", "unnumbered_cumulative_transcript"),
    *("noise_with_empty_final", "noise_without_final", "muted_utterance"),
    *("long_correction", "amended_answer", "repeated_agent_words", "hello_into_silence"),
    *("duplicate_after_other_arguments", "duplicate_after_other_tool", "identical_calls_in_reply"),
    *("other_arguments_in_flight", "repeatable_in_flight", "other_arguments_after_unknown"),
    "again_after_refusal",
    *_MARKUP_PATTERNS,
    *("huge_result", "status_prefix_result", "lone_surrogate_result", "unserializable_result"),
    *("card_number", "repeated_secret", "transfer_timeout", "transfer_after_turn"),
)


def count_inputs(record: SessionRecord) -> Counter[str]:
    """Return how often each of `INPUT_KINDS` occurred in `record`."""
    finders = (_find_speech, _find_finals, _find_model_output, _find_results, _find_digits, _find_transfers)
    return Counter(kind for find_kinds in finders for kind in find_kinds(record))


def get_close_time_ms(record: SessionRecord) -> float:
    """Return when the caller hung up or the session closed, whichever was first."""
    return min((record.hang_up_ms, *(time_ms for time_ms, _ in record.close_events)))


def list_own_transcripts(record: SessionRecord, speech: UserSpeechInterval) -> list[TranscriptEvent]:
    """Return the transcripts of `speech`, excluding resent finals."""
    return [
        transcript
        for transcript in record.transcripts
        if transcript.speech is speech and not transcript.is_resent
    ]


def _get_played_tokens(record: SessionRecord, start_ms: int, end_ms: int) -> tuple[str, ...]:
    chunks = (
        chunk.speech
        for chunk in record.transport_calls
        if chunk.speech and start_ms <= chunk.timestamp_ms < end_ms
    )
    return tokenize(" ".join(word.text for speech in chunks for word in speech.words))


def _find_speech(record: SessionRecord) -> Iterator[str]:
    close_time_ms = get_close_time_ms(record)
    speech_intervals = [speech for speech in record.speech_intervals if speech.end_ms < close_time_ms]
    for index, speech in enumerate(speech_intervals):
        transcripts = list_own_transcripts(record, speech)
        if speech.is_muted:
            yield "muted_utterance"
        if not speech.text:
            yield "noise_with_empty_final" if transcripts else "noise_without_final"
            continue
        yield from _classify_transcripts(record, speech, transcripts)
        if index == 0:
            continue
        tokens = tokenize(speech.text)
        if tokens[:1] == ("no",) and speech.end_ms - speech.start_ms > _LONG_DELAY_MS:
            yield "long_correction"
        if tokens == ("hello",) and not _get_played_tokens(
            record, speech_intervals[index - 1].end_ms, speech.start_ms
        ):
            yield "hello_into_silence"
        if len(tokens) < _MIN_PHRASE_TOKENS:
            continue
        if find_tokens(tokens, _get_played_tokens(record, 0, speech.start_ms - _OLD_SPEECH_MS)):
            yield "repeated_agent_words"


def _classify_transcripts(
    record: SessionRecord, speech: UserSpeechInterval, transcripts: Sequence[TranscriptEvent]
) -> Iterator[str]:
    tokens = tokenize(speech.text)
    interims = [tokenize(transcript.text) for transcript in transcripts if not transcript.is_final]
    final = next((transcript for transcript in transcripts if transcript.is_final), None)
    if final and final.time_ms > speech.end_ms + _LONG_DELAY_MS:
        yield "very_late_transcript"
    if final and not interims:
        yield "final_only_transcript"
    if any(
        token in record.quoted_values and token not in tokens for interim in interims for token in interim
    ):
        yield "misheard_argument"
    follows_prompt = any(prompt.time_ms < speech.start_ms for prompt in record.confirmation_prompts)
    if follows_prompt and interims[-1:] == [("yes",)] and len(tokens) >= _MIN_PHRASE_TOKENS:
        yield "amended_answer"


def _find_finals(record: SessionRecord) -> Iterator[str]:
    latest_start_ms = 0
    for final in (transcript for transcript in record.transcripts if transcript.is_final):
        if final.is_resent:
            kind = "cumulative_transcript" if len(final.resent_intervals) > 1 else "duplicate_transcript"
            yield kind if final.has_segment_number else f"unnumbered_{kind}"
        elif final.speech.start_ms < latest_start_ms:
            yield "reordered_transcript"
        else:
            latest_start_ms = final.speech.start_ms


def _find_model_output(record: SessionRecord) -> Iterator[str]:
    for attempt in record.requests:
        yield from (kind for kind, pattern in _MARKUP_PATTERNS.items() if pattern.search(attempt.text))
        if not (attempt.is_finished and attempt.tool_calls):
            continue
        tool_calls = [
            (tool_call.name, args)
            for tool_call, args in zip(attempt.tool_calls, attempt.arguments, strict=True)
        ]
        earlier_runs = [run for run in record.runs if run.start < attempt.start and run.tool.kind != "read"]
        for index, (name, arguments) in enumerate(tool_calls):
            if arguments is not None:
                yield from set(_classify_tool_call(name, arguments, earlier_runs, attempt.start))
                if (name, arguments) in tool_calls[:index]:
                    yield "identical_calls_in_reply"
        refused_names = {tool_call.name for tool_call in find_rejected_duplicates(attempt.request.messages)}
        if any(
            tool_call.name in refused_names and '"again"' in tool_call.arguments
            for tool_call in attempt.tool_calls
        ):
            yield "again_after_refusal"


def _classify_tool_call(
    name: str, arguments: dict[str, Any], earlier_runs: Sequence[ObservedToolRun], request_ms: int
) -> Iterator[str]:
    for index, run in enumerate(earlier_runs):
        if run.tool.name != name:
            continue
        is_running = run.result_ms > request_ms
        if run.tool.kind != "write":
            if is_running and run.args == arguments:
                yield "repeatable_in_flight"
        elif run.args == arguments:
            for later_run in earlier_runs[index + 1 :]:
                if later_run.tool.name != name:
                    yield "duplicate_after_other_tool"
                elif later_run.args != arguments:
                    yield "duplicate_after_other_arguments"
        elif is_running:
            yield "other_arguments_in_flight"
        elif run.ending == "raised" or run.result_ms == run.deadline_ms:
            yield "other_arguments_after_unknown"


def _find_results(record: SessionRecord) -> Iterator[str]:
    for run in record.runs:
        text = run.text if run.ending == "returned" and run.text else ""
        if len(text) > _HUGE_RESULT_CHARS:
            yield "huge_result"
        if text.startswith(STATUS_PREFIXES):
            yield "status_prefix_result"
        if _LONE_SURROGATE_PATTERN.search(text):
            yield "lone_surrogate_result"
        if type(getattr(run.result, "result", run.result)) is object:
            yield "unserializable_result"


def _find_digits(record: SessionRecord) -> Iterator[str]:
    def get_keys_after(start_ms: float) -> str:
        return "".join(key for time_ms, key in record.key_presses if time_ms > start_ms)

    if any(number in get_keys_after(-1) for number in CARD_NUMBERS):
        yield "card_number"
    for wait in record.input_waits:
        if (
            wait.is_private
            and len(wait.digits) >= _MIN_SECRET_DIGITS
            and wait.digits in get_keys_after(wait.end_ms)
        ):
            yield "repeated_secret"


def _find_transfers(record: SessionRecord) -> Iterator[str]:
    for attempt in record.end_attempts:
        is_stalled = any(
            fault.kind == "stall" and fault.start_ms == attempt.start_ms
            for fault in record.get_faults("line")
        )
        if attempt.transfer_target and is_stalled and attempt.end_ms < get_close_time_ms(record):
            yield "transfer_timeout"
    for run in record.runs:
        if run.end_request and run.end_request.transfer_target:
            turn_times_ms = [
                time_ms for time_ms, _ in record.turns if run.start < time_ms < run.end_request.time_ms
            ]
            if turn_times_ms and _get_played_tokens(record, turn_times_ms[-1], run.end_request.time_ms):
                yield "transfer_after_turn"
