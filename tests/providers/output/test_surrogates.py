"""Surrogates in a session, where redaction may handle LLM output before `FallbackLLM` does."""

import pytest

from cueline import Agent, ToolCall, tool
from cueline.simulator import run_virtual
from cueline.simulator.fakes import KeywordLLM
from tests.support.manual_session import open_session, run_text_turn


@pytest.mark.parametrize("is_sensitive", [False, True])
def test_session_continues_after_lone_surrogates(is_sensitive):
    notes = []

    @tool(sensitive=is_sensitive)
    async def save(note: str) -> str:
        notes.append(note)
        return "Saved."

    async def run_session():
        llm = KeywordLLM({"Do it": ToolCall("save", '{"note": "a\ud83d"}'), "Saved": "It is \udc00 saved."})
        async with open_session(Agent(tools=[save]), llm=llm) as (session, transport):
            await run_text_turn(session)
        return transport.played_text

    assert run_virtual(run_session()).endswith("It is saved.")
    assert notes == ["a\ufffd"]
