"""`FallbackLLM`: failover, retry deduplication, output filtering and progress timeouts."""

import asyncio
import itertools

import msgspec
import pytest

from cueline import Request, Settings, ToolCall
from cueline.messages.chat import ToolSpec
from cueline.providers.failover.attempts import ProviderError
from cueline.providers.failover.llm import TOOL_CALL_AS_TEXT_NOTE, TOOL_CALL_NOT_ALLOWED_NOTE, FallbackLLM
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeLLM
from tests.providers.failover.support import STALL, ScriptedProvider, collect_items


@pytest.mark.parametrize("failing_script", [[STALL], [OSError()], [asyncio.CancelledError()], []])
def test_fallback_llm_stays_preferred_after_failure(failing_script):
    llm = FallbackLLM([ScriptedProvider(failing_script), ScriptedProvider(["One."], ["Two."])], Settings())
    assert collect_items(llm.generate(Request(())), llm.generate(Request(()))) == ["One.", "Two."]


@pytest.mark.parametrize(
    "retry_deltas",
    [
        ["We ", "open ", "at nine."],
        ["at nine."],
        [" at", " nine."],
        ["We open at nine."],
        ["we, open at nine."],
        ["open at nine."],
    ],
)
def test_retry_continues_partial_response_without_repetition(retry_deltas):
    provider = ScriptedProvider(["We", " open", OSError()], retry_deltas)
    assert (
        "".join(collect_items(FallbackLLM([provider], Settings()).generate(Request(()))))
        == "We open at nine."
    )
    assert provider.requests[1].messages[0].content == "We open"


@pytest.mark.parametrize("partial_tag", ["[lau", '<break time="1'])
@pytest.mark.parametrize(("final_steps", "expected"), [([OSError()], "Sure. We open."), ([], "Sure.")])
def test_tag_that_a_stream_leaves_unclosed_is_dropped(partial_tag, final_steps, expected):
    provider = ScriptedProvider(["Sure. ", partial_tag, *final_steps], ["We open."])
    assert (
        "".join(collect_items(FallbackLLM([provider], Settings()).generate(Request(())))).split()
        == expected.split()
    )


@pytest.mark.parametrize(
    ("previous_text", "retry_text", "expected"),
    [
        ("Do not eat.", "Do not drink.", "Do not eat. Do not drink."),
        ("Sure, we open at", "We open at nine.", "Sure, we open at nine."),
        ("Hello. We op", "Hello. We open.", "Hello. We open."),
        ("It is free. We", "It is free. Come early.", "It is free. We Come early."),
        ("We saw the", "theatre.", "We saw the theatre."),
        ("Yes.", "Yes.", "Yes."),
        ("It is $3", ".50.", "It is $3.50."),
    ],
)
def test_retry_removes_only_repeated_text(previous_text, retry_text, expected):
    llm = FallbackLLM([ScriptedProvider([previous_text, OSError()], [retry_text])], Settings())
    assert "".join(collect_items(llm.generate(Request(())))) == expected


def test_stream_of_only_heartbeats_times_out():
    llm = FallbackLLM([ScriptedProvider([""] * 100, ["Hi."])], Settings())
    assert collect_items(llm.generate(Request(()))) == ["Hi."]


def test_failed_stream_yields_no_partial_tool_call_batch():
    tool_calls = [ToolCall("a"), ToolCall("b")]
    llm = FallbackLLM([ScriptedProvider([tool_calls[0], OSError()], tool_calls)], Settings())
    assert collect_items(llm.generate(Request(()))) == tool_calls


def test_provider_attribute_extends_first_token_timeout():
    provider = ScriptedProvider(["One."])
    provider.patience_ms = 2000
    assert collect_items(FallbackLLM([provider], Settings(first_token_ms=10)).generate(Request(()))) == [
        "One."
    ]


def test_provider_error_names_last_failure():
    llm = FallbackLLM([ScriptedProvider([OSError()], [OSError()], [STALL])], Settings())
    with pytest.raises(ProviderError, match="ScriptedProvider: TimeoutError: no output within 4000 ms"):
        collect_items(llm.generate(Request(())))


BOOKING_REQUEST = Request((), (ToolSpec("book", "", {}),))
TEXT_TOOL_CALL = '<tool_call>{"name": "book", "arguments": {"card": "4111"}}</tool_call>'


def generate_items(*llms, request=BOOKING_REQUEST):
    return collect_items(FallbackLLM(llms, Settings()).generate(request))


@pytest.mark.parametrize("preamble", [[], ["One moment."]])
def test_text_tool_call_is_retried_with_a_note(preamble):
    llm = ScriptedProvider([*preamble, TEXT_TOOL_CALL, " It is booked."], [*preamble, ToolCall("book")])
    assert generate_items(llm) == [*preamble, ToolCall("book")]
    *previous_messages, note = llm.requests[1].messages
    assert [message.content for message in previous_messages] == preamble
    assert note.content.endswith(TOOL_CALL_AS_TEXT_NOTE)


def test_retry_note_does_not_request_a_forbidden_tool_call():
    llm = ScriptedProvider([TEXT_TOOL_CALL], ["No."])
    assert generate_items(llm, request=Request((), BOOKING_REQUEST.tools, may_call=False)) == ["No."]
    assert llm.requests[1].messages[-1].content == TOOL_CALL_NOT_ALLOWED_NOTE


def test_text_tool_call_beside_a_real_one_is_not_retried():
    llm = ScriptedProvider([TEXT_TOOL_CALL, "One moment.", ToolCall("book")])
    assert generate_items(llm) == ["One moment.", ToolCall("book")]


def test_empty_retry_does_not_resolve_a_text_tool_call():
    with pytest.raises(ProviderError):
        generate_items(ScriptedProvider(["One moment.", TEXT_TOOL_CALL], [], ["One moment."]))


def test_repeated_text_tool_call_fails_without_logging_its_arguments(log):
    with pytest.raises(ProviderError, match="tool call written as text") as error_info:
        generate_items(ScriptedProvider(*[[TEXT_TOOL_CALL]] * 3))
    assert len(log) == 3
    assert "card" not in f"{error_info.value} {log}"


def test_response_with_only_reasoning_is_retried():
    assert generate_items(ScriptedProvider(["<think>", "Secret."], ["Hi."])) == ["Hi."]


def test_llm_that_omits_the_opening_tag_is_buffered_in_later_sessions():
    deltas = ["Secret.", "</think>", "Hi."]
    llm = ScriptedProvider(deltas, deltas, ["One.", " Two."], ["One.", " Two."])
    generate_items(llm)
    assert generate_items(llm) == ["Hi."]
    assert generate_items(llm) == ["One. Two."]
    assert generate_items(llm) == ["One.", " Two."]


class FixedIntervalLLM:
    def __init__(self, items, interval_seconds, timeout_ms=0):
        self.items = items
        self.interval_seconds = interval_seconds
        self.patience_ms = timeout_ms

    async def generate(self, request):
        for item in self.items:
            await asyncio.sleep(self.interval_seconds)
            yield item


@pytest.mark.parametrize(
    ("first_items", "repeated_items", "max_seconds"),
    [
        ([], ["\n"], 5),
        ([], [".", " -", "😀"], 5),
        (["Well,"], [" "], 5),
        ([], ["", "\n"], 32),
        (["<think>"], ["more "], 32),
        (["<tool_call>"], ["more "], 32),
        (['{"a": "'], ["more "], 32),
        ([], [ToolCall("book")], 32),
    ],
)
def test_stream_without_progress_times_out(first_items, repeated_items, max_seconds):
    async def read_response():
        start_time_s = asyncio.get_running_loop().time()
        stalled_llm = FixedIntervalLLM(itertools.chain(first_items, itertools.cycle(repeated_items)), 0.25)
        llm = FallbackLLM([stalled_llm, FakeLLM("Hi.", latency_ms=0)], Settings())
        text = "".join([item async for item in llm.generate(BOOKING_REQUEST)])
        return text, asyncio.get_running_loop().time() - start_time_s

    text, elapsed_seconds = run_virtual(read_response())
    assert text.split() == (["Well,", "Hi."] if first_items == ["Well,"] else ["Hi."])
    assert elapsed_seconds <= max_seconds


@pytest.mark.parametrize("interval_seconds", [0, 2])
def test_endless_distinct_tool_calls_fail(interval_seconds):
    tool_calls = (ToolCall("book", f'{{"seat": {seat}}}') for seat in itertools.count())
    assert generate_items(FixedIntervalLLM(tool_calls, interval_seconds), ScriptedProvider(["Hi."])) == [
        "Hi."
    ]


def test_slow_llm_that_makes_progress_does_not_time_out():
    tool_calls = [ToolCall("book", f'{{"seat": {seat}}}') for seat in range(10)]
    deltas = ["<think>", "Hm", "</think>", *["Go", ",", " ", "on", ". "] * 10]
    items = generate_items(FixedIntervalLLM([*deltas, *tool_calls], 10, timeout_ms=30_000))
    assert "".join(items[:-10]) == "Go, on. " * 10
    assert items[-10:] == tool_calls


def test_surrogates_in_text_are_joined_or_replaced():
    items = generate_items(ScriptedProvider(["Hi \ud83d", "\ude00 a\udc00", " b\ud83d", "c", "\ud83d"]))
    assert "".join(items) == "Hi 😀 a\ufffd b\ufffdc"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\ud83d", "\ufffd"),
        ("\ud83d\ude00", "😀"),
        (r"\ud83d \uDE00", "\ufffd \ufffd"),
        (r"\ud83d\ude00", "😀"),
        (r"\\ud83d", r"\ud83d"),
    ],
)
def test_surrogates_in_arguments_are_joined_or_replaced(source, expected):
    [tool_call] = generate_items(ScriptedProvider([ToolCall("book", f'{{"note": "{source}"}}')]))
    assert msgspec.json.decode(tool_call.arguments) == {"note": expected}
