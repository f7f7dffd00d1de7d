"""The context window, and the history in OpenAI's format."""

import itertools
import json

from cueline import Agent, Settings, tool
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time

CONTEXT_CHARS = 3000


@tool(read_only=True)
async def look() -> str:
    return "seen " + "lots " * 30


async def run_long_session(turn_count=80):
    write_executions = []

    async def book() -> str:
        write_executions.append(1)
        return "row 7"

    llm = KeywordLLM(
        {
            "Book": build_tool_call("book"),
            "Look": [build_tool_call("look"), build_tool_call("look")],
            "": "Right.",
        }
    )
    agent = Agent(
        instructions="Be brief.", tools=[look, book], settings=Settings(context_chars=CONTEXT_CHARS)
    )
    async with open_session(agent, llm=llm) as (session, _):
        await run_text_turn(session, "Book it.")
        for turn_index in range(turn_count):
            text = f"Look at {turn_index}." if turn_index % 3 else f"Just chatting about {turn_index}."
            await run_text_turn(session, text)
        await run_text_turn(session, "Book it.")
    return session, [request.messages for request in llm.requests], write_executions


@use_virtual_time
async def test_requests_are_bounded_and_valid_while_history_is_complete():
    session, requests, _ = await run_long_session()
    for messages in requests:
        assert messages[0].content == "Be brief."
        assert sum(len(message.content) for message in messages) < CONTEXT_CHARS * 1.3
        tool_call_ids = [tool_call.id for message in messages for tool_call in message.calls]
        assert tool_call_ids == [message.call_id for message in messages if message.role == "tool"]
    assert sum(message.role == "user" for message in session.history) == 82


@use_virtual_time
async def test_request_prefix_rarely_changes():
    _, requests, _ = await run_long_session()
    prefix_change_count = sum(
        next_request[: len(previous_request)] != previous_request
        for previous_request, next_request in itertools.pairwise(requests)
    )
    assert 0 < prefix_change_count < len(requests) / 6


@use_virtual_time
async def test_old_write_is_retained_and_not_executed_again():
    _, requests, write_executions = await run_long_session()
    assert "Just chatting about 0." not in [message.content for message in requests[-1]]
    assert "row 7" in [message.content for message in requests[-1]]
    assert write_executions == [1]


@use_virtual_time
async def test_history_round_trips_through_openai_format():
    first_session, _, _ = await run_long_session(turn_count=4)
    history_json = json.dumps([message.to_openai() for message in first_session.history])
    async with open_session(history=json.loads(history_json)) as (second_session, _):
        assert second_session.history == first_session.history
