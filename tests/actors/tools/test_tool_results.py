"""A tool's result never changes its status, and never breaks the rest of the session."""

import pytest

from cueline import Agent, ChatMessage, ToolCall, ToolContext, ToolError, Verbatim, tool
from cueline.events import CallChanged, ErrorOccurred
from cueline.simulator import run_virtual
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.manual_session import collect_events, open_session, run_text_turn

MISLEADING_RESULTS = [
    "Failed: 0, booked: 1.",
    "NOT run out of stock, so it is booked.",
    "Outcome unknown: is the name of the play.",
    "Cancelled before it finished. That was the old booking.",
    "In progress at the kitchen, ready at six.",
    "Succeeded, with this result: Failed: 0",
]


def run_tool(work, llm=None, turns=("Do it.",), **options):
    """Return the session after `turns`, with its CallChanged and ErrorOccurred events."""

    async def run_session():
        providers = {"llm": llm} if llm else {}
        async with open_session(Agent(tools=[work]), **providers, **options) as (session, _):
            change_events = collect_events(session, CallChanged)
            errors = collect_events(session, ErrorOccurred)
            for text in turns:
                await run_text_turn(session, text)
        return session, change_events, errors

    return run_virtual(run_session())


def get_tool_messages(messages):
    return [message for message in messages if message.role == "tool"]


@pytest.mark.parametrize("result", MISLEADING_RESULTS)
@pytest.mark.parametrize(
    "convert", [lambda message: message, ChatMessage.to_openai], ids=["native", "openai"]
)
def test_status_survives_history_export_whatever_the_result_starts_with(result, convert):
    run_count = 0

    async def work() -> str:
        nonlocal run_count
        run_count += 1
        return result

    first_session, _, _ = run_tool(work)
    second_session, _, _ = run_tool(work, history=[convert(message) for message in first_session.history])
    assert run_count == 1
    assert second_session.history[:4] == first_session.history
    assert first_session.history[2].content == result
    assert first_session.history[2].status == "done"
    assert get_tool_messages(second_session.history)[-1].status == "not_run"


class SmallContextLLM(KeywordLLM):
    context_tokens = 4096

    def generate(self, request):
        if sum(len(message.content) for message in request.messages) > 3 * self.context_tokens:
            raise ValueError("context_length_exceeded")
        return super().generate(request)


@pytest.mark.parametrize("sensitive", [False, True])
@pytest.mark.parametrize(("result_chars", "tool_call_count"), [(20_000, 1), (1_100_000, 1), (20_000, 4)])
def test_large_result_is_truncated_in_requests_and_events_but_not_in_history(
    result_chars, tool_call_count, sensitive
):
    @tool(read_only=True, sensitive=sensitive)
    async def work(page: int) -> str:
        return str(page) * result_chars

    llm = SmallContextLLM({"List": [build_tool_call("work", page=page) for page in range(tool_call_count)]})
    session, change_events, errors = run_tool(work, llm, turns=["List it.", *["Next?"] * 10])
    assert errors == []
    assert sum(message.content == "Go on." for message in session.history) == 11
    stored_lengths = [len(message.content) for message in get_tool_messages(session.history)]
    assert stored_lengths == [result_chars] * tool_call_count
    truncated_result = get_tool_messages(llm.requests[1].messages)[0].content
    assert f"this result has {result_chars} characters" in truncated_result
    assert max(len(change.record.output) for change in change_events) <= 8000


def test_many_medium_results_share_one_limit():
    @tool(read_only=True)
    async def work(page: int) -> str:
        return "x" * 1500

    llm = SmallContextLLM({"List": [build_tool_call("work", page=page) for page in range(12)]})
    _, _, errors = run_tool(work, llm, turns=["List it.", "Next?"])
    assert errors == []


def test_large_result_in_initial_history_is_truncated():
    async def work() -> None:
        pass

    history = [
        ChatMessage("user", "List it."),
        ChatMessage("assistant", calls=(ToolCall("list", id="a"),)),
        ChatMessage("tool", "x" * 50_000, call_id="a"),
    ]
    session, _, errors = run_tool(work, SmallContextLLM({}), history=history)
    assert errors == []
    assert session.history[-1].content == "Go on."


@pytest.mark.parametrize(
    "result", ["caf\udce9", {"name": "caf\udce9"}, Verbatim("caf\udce9 booked"), ToolError("caf\udce9")]
)
def test_lone_surrogate_is_replaced(result):
    async def work(ctx: ToolContext) -> object:
        ctx.progress("caf\udce9")
        if isinstance(result, ToolError):
            raise result
        return result

    session, change_events, errors = run_tool(work)
    assert errors == []
    assert "caf\ufffd" in session.history[2].content
    assert all(change.record.output.isprintable() for change in change_events)
    assert all(message.content.isprintable() for message in session.history)


class UnprintableObject:
    def __str__(self):
        raise KeyError


def test_dictionary_with_non_json_keys_is_formatted_with_repr():
    async def work() -> object:
        return {("Monday", 9): "free"}

    session, _, errors = run_tool(work)
    assert errors == []
    assert session.history[2].content == "{('Monday', 9): 'free'}"


@pytest.mark.parametrize("result", [object(), {"rows": [object()]}, iter([1]), UnprintableObject()])
@pytest.mark.parametrize(("read_only", "expected_status"), [(False, "done"), (True, "failed")])
def test_unserializable_result_is_an_error_that_names_the_tool(result, read_only, expected_status):
    @tool(read_only=read_only)
    async def work() -> object:
        return result

    session, _, errors = run_tool(work)
    assert [(error.source, "tool work" in error.message) for error in errors] == [("tool", True)]
    assert session.history[2].status == expected_status
    assert "could not be serialized" in session.history[2].content
