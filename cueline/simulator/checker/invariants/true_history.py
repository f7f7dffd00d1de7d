"""True history: the history matches the caller's input and the played audio, and requests are well formed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cueline.messages.chat import ChatMessage
from cueline.messages.turns import Acknowledged
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.playout import WordPlayout
from cueline.simulator.checker.analysis.requests import count_shared_messages
from cueline.simulator.checker.analysis.text import ends_sentence, find_first_missing, tokenize
from cueline.simulator.checker.tolerances import CRASH_SENTENCE, OUTPUT_LAG, OUTPUT_STALL

_QUOTED_TOKEN_COUNT = 4


def check_true_history(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `true history` guarantee."""
    record = analysis.record
    if not record.close_events:
        return
    yield from _check_agent_messages(analysis)
    yield from _check_user_messages(analysis)
    if any(message.status == "running" for message in analysis.tool_calls.stored_messages.values()):
        yield "the final history has a tool call with the status running"
    if not _MessageValidator().validate(record.history):
        yield "in the history, tool calls and results are not paired in order"
    validator = _MessageValidator()
    for attempt in record.requests:
        if not validator.validate(attempt.request.messages):
            yield f"in the request at {attempt.start} ms, tool calls and results are not paired in order"
            return


def _check_agent_messages(analysis: CallAnalysis) -> Iterator[str]:
    """Each comparison is exact at first, so that a tolerance is counted only if it is needed."""
    messages = (message for message in analysis.record.history if message.role == "assistant")
    stored_tokens = [token for message in messages for token in tokenize(message.content)]
    played_tokens = _list_tokens(word for word in analysis.word_playouts if word.is_complete)
    if find_first_missing(stored_tokens, played_tokens) is not None:
        index = find_first_missing(stored_tokens, _list_tokens(_list_storable_words(analysis)))
        if index is not None:
            yield f"the history contains {_quote_tokens(stored_tokens, index)}, which was not played in full"
            return
    if analysis.record.is_scripted and find_first_missing(played_tokens, stored_tokens) is not None:
        required_tokens = _list_tokens(_iter_required_words(analysis))
        index = find_first_missing(required_tokens, stored_tokens)
        if index is not None:
            yield f"the history lacks {_quote_tokens(required_tokens, index)}, which was played"


def _list_tokens(words: Iterable[WordPlayout]) -> list[str]:
    return [token for word in words for token in tokenize(word.text)]


def _quote_tokens(tokens: list[str], start_index: int) -> str:
    return repr(" ".join(tokens[start_index : start_index + _QUOTED_TOKEN_COUNT]))


def _list_storable_words(analysis: CallAnalysis) -> list[WordPlayout]:
    """Return the words that were played in full, and the sentences that a stalled transport received."""
    words = []
    is_sent_in_full = False
    for word in reversed(analysis.word_playouts):
        is_sent_in_full = word.is_lost_to_lag and (is_sent_in_full or word.ends_synthesis)
        stall_ms = word.cleared_ms - word.end_ms
        if word.is_complete or (is_sent_in_full and analysis.usage.allow(OUTPUT_STALL, stall_ms)):
            words.append(word)
    return words[::-1]


def _iter_required_words(analysis: CallAnalysis) -> Iterator[WordPlayout]:
    """Yield the words that were played in full and that no tolerance lets the history omit."""
    usage = analysis.usage
    words = analysis.word_playouts
    for index, word in enumerate(words):
        if not word.is_complete:
            continue
        if word.is_lagged and usage.allow(OUTPUT_LAG, _measure_audio_until_clear(words, index)):
            continue
        crash_ms = next(analysis.crashes.iter_near(word.sent_ms), None)
        if crash_ms is None or not usage.allow(CRASH_SENTENCE, crash_ms - _get_sentence_end(analysis, index)):
            yield word


def _measure_audio_until_clear(words: Sequence[WordPlayout], first_index: int) -> float:
    """Return the duration of the audio that was played from `words[first_index]` until the next clear."""
    duration_ms = 0.0
    for index in range(first_index, len(words)):
        word = words[index]
        if not word.is_complete or word.cleared_ms != words[first_index].cleared_ms:
            break
        duration_ms += word.end_ms - word.start_ms
        if duration_ms > OUTPUT_LAG.bound_ms:
            break
    return duration_ms


def _get_sentence_end(analysis: CallAnalysis, first_index: int) -> float:
    """Return when the sentence of the word at `first_index` ended. A provider retry after it extends it."""
    words = analysis.word_playouts
    sent_ms = words[first_index].sent_ms
    for index in range(first_index, len(words)):
        word = words[index]
        if word.is_complete and word.ends_synthesis and ends_sentence(word.text):
            end_ms = max(word.end_ms, word.actual_end_ms)
            next_start_ms = words[index + 1].start_ms if index + 1 < len(words) else analysis.end_ms
            has_tts_retry = analysis.tts_fault_spans.has_overlapping(sent_ms, next_start_ms)
            has_llm_retry = analysis.llm_failures.has_near(sent_ms, next_start_ms)
            return max(end_ms, next_start_ms) if has_tts_retry or has_llm_retry else end_ms
    return analysis.end_ms


def _check_user_messages(analysis: CallAnalysis) -> Iterator[str]:
    """Compare the history with the events. `no lost input` compares the events with the utterances."""
    missing_texts = Counter(text for _, text in analysis.turn_texts)
    missing_texts.update(event.text for _, event in analysis.index_events(Acknowledged))
    missing_texts.subtract(message.content for message in analysis.record.history if message.role == "user")
    for text in +missing_texts:
        yield f"the history lacks the caller's {text!r}"


class _MessageValidator:
    """Validates successive message lists, skipping the prefix that each shares with the previous one."""

    def __init__(self) -> None:
        self._previous_messages: Sequence[ChatMessage] = ()
        self._tool_call_ids: set[str] = set()

    def validate(self, messages: Sequence[ChatMessage]) -> bool:
        """Return whether each tool call has a unique id and is followed by exactly one tool message."""
        start_index = count_shared_messages(self._previous_messages, messages)
        while start_index and (messages[start_index - 1].role == "tool" or messages[start_index - 1].calls):
            start_index -= 1
            if messages[start_index].calls:
                break
        for message in self._previous_messages[start_index:]:
            self._tool_call_ids.difference_update(tool_call.id for tool_call in message.calls)
        self._previous_messages = messages
        expected_ids: list[str] = []
        for message in messages[start_index:]:
            expected_id = expected_ids.pop(0) if expected_ids else ""
            if message.call_id != expected_id:
                return False
            for tool_call in message.calls:
                if tool_call.id in self._tool_call_ids:
                    return False
                self._tool_call_ids.add(tool_call.id)
                expected_ids.append(tool_call.id)
        return not expected_ids
