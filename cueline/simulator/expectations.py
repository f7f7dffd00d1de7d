"""Checks a scenario's `[expect]` table against the observed session."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from cueline.actors.text import Words, contains_phrase, normalize_words
from cueline.adapters.playout_recorder import PlayedWord
from cueline.messages.chat import ChatMessage
from cueline.simulator.checker.analysis.playout import list_word_playouts
from cueline.simulator.checker.record import SessionRecord
from cueline.simulator.scenario import DtmfInput, Expectations, ExpectedArguments, Utterance
from cueline.simulator.tool_exceptions import find_tool_exceptions


def check_expectations(
    expected: Expectations, record: SessionRecord, played_words: Sequence[PlayedWord]
) -> list[str]:
    """Return a message for each unmet entry of `expected`. Each message starts with the entry's key."""
    return [
        *_check_tool_runs(expected, record),
        *_check_tool_exceptions(expected, record),
        *_check_played_phrases(expected, played_words),
        *_check_playout_intervals(expected, played_words),
        *_check_history(expected, record),
        *_check_requests(expected, record),
        *_check_speakers(expected, record),
        *_check_session_end(expected, record),
    ]


def check_pending_inputs(pending_inputs: Sequence[Utterance | DtmfInput]) -> list[str]:
    """Return a message about the first user input whose start condition never held, if there is one."""
    if not pending_inputs:
        return []
    user_input = pending_inputs[0]
    action = (
        f"said {user_input.says!r}" if isinstance(user_input, Utterance) else f"pressed {user_input.press}"
    )
    reason = f"had not said {user_input.after!r}" if user_input.after else "had not become idle"
    return [f"the caller never {action}: when the call ended, the agent {reason}"]


def _check_tool_exceptions(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    if expected.tool_exceptions is None:
        return
    exception_count = len(find_tool_exceptions(record.runs))
    if exception_count != expected.tool_exceptions:
        yield (
            f"tool_exceptions: tools raised {exception_count} unexpected exceptions,"
            f" not {expected.tool_exceptions}"
        )


def _check_tool_runs(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    for tool_name, expected_count in expected.runs.items():
        run_count = len([run for run in record.runs if run.tool.name == tool_name])
        if run_count != expected_count:
            yield f"runs: {tool_name} ran {run_count} times, not {expected_count}"
    entries = (expected.ran_with,) if isinstance(expected.ran_with, ExpectedArguments) else expected.ran_with
    for entry in entries:
        expected_arguments = msgspec.json.decode(msgspec.json.encode(entry.args))
        actual_arguments = [run.args for run in record.runs if run.tool.name == entry.tool]
        if not any(expected_arguments.items() <= arguments.items() for arguments in actual_arguments):
            yield f"ran_with: {entry.tool} never ran with {expected_arguments}, but with {actual_arguments}"


def _check_played_phrases(expected: Expectations, played_words: Sequence[PlayedWord]) -> Iterator[str]:
    timed_words = [
        (word, played_word.start)
        for played_word in played_words
        if not played_word.cut
        for word in normalize_words(played_word.word)
    ]
    words = tuple(word for word, _ in timed_words)

    def find_start_times_ms(phrase: str) -> list[int]:
        return [timed_words[index][1] for index in _find_phrase(words, phrase)]

    for phrase in expected.heard_once:
        occurrence_count = len(_find_phrase(words, phrase))
        if occurrence_count != 1:
            yield f"heard_once: {phrase!r} was heard {occurrence_count} times"
    for phrase in expected.never_heard:
        start_times_ms = find_start_times_ms(phrase)
        if start_times_ms:
            yield f"never_heard: {phrase!r} was heard at {start_times_ms[0]}"
    yield from _check_phrase_order(expected.heard_in_order, words)
    for phrase, deadline_ms in expected.heard_by.items():
        start_times_ms = find_start_times_ms(phrase)
        if not start_times_ms:
            yield f"heard_by: {phrase!r} was never heard"
        elif start_times_ms[0] > deadline_ms:
            yield f"heard_by: {phrase!r} started at {start_times_ms[0]}, after {deadline_ms}"


def _check_phrase_order(phrases: Sequence[str], words: Words) -> Iterator[str]:
    min_index = 0
    for phrase in phrases:
        indices = [index for index in _find_phrase(words, phrase) if index >= min_index]
        if not indices:
            yield f"heard_in_order: {phrase!r} was not heard in the expected order"
            return
        min_index = indices[0] + len(normalize_words(phrase))


def _check_playout_intervals(expected: Expectations, played_words: Sequence[PlayedWord]) -> Iterator[str]:
    def find_overlapping_words(start_ms: int, end_ms: int) -> list[str]:
        return [word.word for word in played_words if word.start < end_ms and word.end > start_ms]

    for start_ms, end_ms in expected.silent:
        words = find_overlapping_words(start_ms, end_ms)
        if words:
            yield f"silent: {words[0]!r} was playing within [{start_ms}, {end_ms}]"
    for start_ms, end_ms in expected.sound:
        if not find_overlapping_words(start_ms, end_ms):
            yield f"sound: nothing was playing within [{start_ms}, {end_ms}]"


def _check_history(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    history_words = _normalize_messages(record.history)
    for phrase in expected.history_has:
        if not contains_phrase(history_words, normalize_words(phrase)):
            yield f"history_has: {phrase!r} is not in the history"
    for phrase in expected.history_lacks:
        if contains_phrase(history_words, normalize_words(phrase)):
            yield f"history_lacks: {phrase!r} is in the history"
    if expected.turns is not None and len(record.turns) != expected.turns:
        yield f"turns: on_turn fired {len(record.turns)} times, not {expected.turns}"


def _check_requests(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    requests = record.requests
    if expected.max_requests is not None and len(requests) > expected.max_requests:
        yield f"max_requests: the LLM got {len(requests)} requests, more than {expected.max_requests}"
    for phrase in expected.requests_lack:
        for observed_request in requests:
            if contains_phrase(
                _normalize_messages(observed_request.request.messages), normalize_words(phrase)
            ):
                yield f"requests_lack: {phrase!r} is in the request at {observed_request.start}"
                break
    last_request_words = _normalize_messages(requests[-1].request.messages if requests else ())
    for phrase in expected.last_request_has:
        if not contains_phrase(last_request_words, normalize_words(phrase)):
            yield f"last_request_has: {phrase!r} is not in the last request"
    for phrase in expected.last_request_lacks:
        if contains_phrase(last_request_words, normalize_words(phrase)):
            yield f"last_request_lacks: {phrase!r} is in the last request"


def _check_speakers(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    if not expected.said_by:
        return
    attributed_words = [
        (word, playout.agent or "a recording")
        for playout in list_word_playouts(record)
        if playout.is_complete
        for word in normalize_words(playout.text)
    ]
    words = tuple(word for word, _ in attributed_words)
    for phrase, agent_name in expected.said_by.items():
        speakers = {attributed_words[index][1] for index in _find_phrase(words, phrase)}
        if speakers != {agent_name}:
            speaker_names = " and ".join(sorted(speakers)) or "nobody"
            yield f"said_by: {phrase!r} was said by {speaker_names}, not {agent_name}"


def _check_session_end(expected: Expectations, record: SessionRecord) -> Iterator[str]:
    closed_at_ms = None
    close_reason = None
    if record.close_events:
        closed_at_ms, closed_event = record.close_events[0]
        close_reason = closed_event.reason
    for key, expected_value, actual_value in (
        ("closed", expected.closed, close_reason),
        ("transferred_to", expected.transferred_to, record.transferred_to or ""),
        ("last_agent", expected.last_agent, record.last_agent),
    ):
        if expected_value not in (None, actual_value):
            yield f"{key}: the value is {actual_value!r}, not {expected_value!r}"
    if expected.closed_within:
        start_ms, end_ms = expected.closed_within
        if closed_at_ms is None or not start_ms <= closed_at_ms <= end_ms:
            yield f"closed_within: the call closed at {closed_at_ms}, outside [{start_ms}, {end_ms}]"


def _find_phrase(words: Words, phrase: str) -> list[int]:
    """Return each index in `words` at which the normalized `phrase` starts."""
    phrase_words = normalize_words(phrase)
    return [index for index in range(len(words)) if words[index : index + len(phrase_words)] == phrase_words]


def _normalize_messages(messages: Iterable[ChatMessage]) -> Words:
    return tuple(itertools.chain.from_iterable(map(_normalize_message, messages)))


@functools.lru_cache(maxsize=4096)
def _normalize_message(message: ChatMessage) -> Words:
    """Cached, because consecutive requests share most of their messages."""
    return normalize_words(" ".join((message.content, *(tool_call.arguments for tool_call in message.calls))))
