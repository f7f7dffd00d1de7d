"""A suspected duplicate tool call is refused with an event, and runs if the LLM retries it with `again`."""

import asyncio
import json

import pytest

from cueline import Agent, Settings, ToolCall, tool
from cueline.events import CallChanged
from cueline.simulator import run_virtual
from cueline.simulator.fakes import build_tool_call
from tests.support.manual_session import collect_events, open_session


class RefusalFollowingLLM:
    """Yields each turn's tool calls. With `follows_refusals`, retries a refused one as the refusal says."""

    def __init__(self, tool_calls_by_turn, *, follows_refusals):
        self.tool_calls_by_turn = tool_calls_by_turn
        self.follows_refusals = follows_refusals
        self.retried_ids = set()

    async def generate(self, request):
        await asyncio.sleep(0.1)
        messages = [message for message in request.messages if message.role != "system"]
        tool_calls = {tool_call.id: tool_call for message in messages for tool_call in message.calls}
        is_tool_running = any(message.status == "running" for message in messages)
        retries = [
            tool_calls[message.call_id]
            for message in messages
            if message.status == "not_run" and message.call_id not in self.retried_ids
            if not (is_tool_running and "once it has ended" in message.content)
        ]
        if messages[-1].role == "user":
            for tool_call in self.tool_calls_by_turn[messages[-1].content]:
                yield tool_call
        elif retries and self.follows_refusals and request.may_call:
            for tool_call in retries:
                self.retried_ids.add(tool_call.id)
                yield ToolCall(tool_call.name, json.dumps(json.loads(tool_call.arguments) | {"again": True}))
        else:
            yield "Okay."


def run_turns(tool_calls_by_turn, *, follows_refusals, duration_seconds=0.1, settings=None, **tool_options):
    """Send a turn every 3 s. Return the added items, and the output of each refused tool call."""
    added_items = []

    @tool(**tool_options)
    async def add(item: str) -> str:
        added_items.append(item)
        await asyncio.sleep(duration_seconds)
        if item == "broken":
            raise ConnectionError
        return "Added."

    async def remove(item: str) -> str:
        return "Removed."

    async def run_session():
        llm = RefusalFollowingLLM(tool_calls_by_turn, follows_refusals=follows_refusals)
        agent = Agent(tools=[add, remove], settings=settings or Settings())
        async with open_session(agent, llm=llm) as (session, _):
            changes = collect_events(session, CallChanged)
            for text in tool_calls_by_turn:
                session.send_text(text)
                await asyncio.sleep(3)
            await session.wait_idle()
        refusals = [change.record.output for change in changes if change.record.state == "refused"]
        assert refusals == [message.content for message in session.history if message.status == "not_run"]
        return refusals

    return added_items, run_virtual(run_session())


ADD_TEA = build_tool_call("add", item="tea")
ADD_CAKE = build_tool_call("add", item="cake")
ADD_BROKEN_ITEM = build_tool_call("add", item="broken")
CASES = {
    "another write in between": ([[ADD_TEA], [ADD_CAKE], [ADD_TEA]], {}, "is the same. Its outcome: Added."),
    "other letter case": ([[ADD_TEA], [build_tool_call("add", item="Tea")]], {}, "is the same"),
    "identical in one reply": ([[ADD_TEA, ADD_TEA]], {}, "in the same reply has the same arguments"),
    "other item while one runs": (
        [[ADD_TEA], [ADD_CAKE]],
        {"duration_seconds": 8},
        "may be this request in other words",
    ),
    "same item while one runs": (
        [[ADD_TEA], [ADD_TEA]],
        {"duration_seconds": 8},
        "in progress has the same arguments",
    ),
    "repeatable while one runs": (
        [[ADD_TEA], [ADD_TEA]],
        {"duration_seconds": 8, "repeatable": True},
        "in progress has the same arguments",
    ),
    "add, remove, add": (
        [[ADD_TEA], [build_tool_call("remove", item="tea")], [ADD_TEA]],
        {},
        "wants it redone",
    ),
    "other item after unknown": ([[ADD_BROKEN_ITEM], [ADD_CAKE]], {}, "has an unknown outcome"),
    "refusal in the last step": (
        [[ADD_TEA], [ADD_CAKE, ADD_TEA]],
        {"settings": Settings(max_rounds=1)},
        "is the same",
    ),
}


@pytest.mark.parametrize("follows_refusals", [False, True])
@pytest.mark.parametrize("case_name", CASES)
def test_suspected_duplicate_is_refused_with_the_reason_and_runs_on_retry(case_name, follows_refusals):
    turns, options, expected_reason = CASES[case_name]
    tool_calls_by_turn = {f"Turn {index}.": tool_calls for index, tool_calls in enumerate(turns)}
    added_items, refusals = run_turns(tool_calls_by_turn, follows_refusals=follows_refusals, **options)
    requested_items = [
        json.loads(tool_call.arguments)["item"]
        for tool_calls in turns
        for tool_call in tool_calls
        if tool_call.name == "add"
    ]
    assert added_items == (requested_items if follows_refusals else requested_items[:-1])
    assert len(refusals) == 1
    assert expected_reason in refusals[0]


@pytest.mark.parametrize(
    ("turns", "expected_items"),
    [
        ([[ADD_TEA, build_tool_call("add", item="tea", again=True)]], ["tea", "tea"]),
        ([[ADD_TEA], [build_tool_call("add", item="cake", again=True)]], ["tea", "cake"]),
        ([[ADD_TEA], [build_tool_call("add", item="tea", again=True)]], ["tea"]),
    ],
)
def test_again_flag_overrides_the_refusal_unless_an_identical_write_is_running(turns, expected_items):
    tool_calls_by_turn = {f"Turn {index}.": tool_calls for index, tool_calls in enumerate(turns)}
    assert run_turns(tool_calls_by_turn, follows_refusals=False, duration_seconds=8)[0] == expected_items


def test_repeatable_setter_may_return_to_an_earlier_value():
    tool_calls_by_turn = {"Tea.": [ADD_TEA], "No, cake.": [ADD_CAKE], "Tea after all.": [ADD_TEA]}
    assert run_turns(tool_calls_by_turn, follows_refusals=False, repeatable=True) == (
        ["tea", "cake", "tea"],
        [],
    )
