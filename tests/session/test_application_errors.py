"""Errors in application code must not corrupt the journal or leak a secret."""

import asyncio
from datetime import timedelta

import pytest

from cueline import Agent, SQLiteJournal, ToolCall, ToolContext, tool
from cueline.simulator import run_virtual
from cueline.simulator.fakes import KeywordLLM
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


@pytest.mark.parametrize("arguments", ["{}", {"day": "x"}])
def test_value_of_the_wrong_type_never_reaches_the_journal(tmp_path, arguments):
    async def work(ctx: ToolContext) -> None:
        ctx.progress(50)

    async def run_session():
        options = {"journal": tmp_path / "calls.db", "call_id": "a"}
        llm = KeywordLLM({"Do": ToolCall("work", arguments)})
        async with open_session(Agent(tools=[work]), llm=llm, **options) as (session, _):
            await run_text_turn(session)
            for method in (session.reply, session.send_text):
                with pytest.raises(TypeError, match="takes a str"):
                    method(None)
        async with open_session(**options) as (session, _):
            return session.resumed

    assert run_virtual(run_session())


@pytest.mark.parametrize("option", [{"call_id": 17}, {"trace": ""}, {"journal": ":memory:"}])
def test_invalid_session_option_raises_an_error_that_names_it(option):
    @use_virtual_time
    async def run_session():
        async with open_session(**option):
            pass

    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        run_session()


@use_virtual_time
async def test_tool_context_works_from_an_executor_thread():
    async def work(ctx: ToolContext) -> None:
        await asyncio.get_running_loop().run_in_executor(None, ctx.reply, "Be brief.")

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
    assert transport.played_text == "All done."


@pytest.mark.parametrize("tool_name", ["work", "work(card=4111)"])
def test_failed_sensitive_tool_call_leaks_no_secret_to_the_trace_or_log(tmp_path, log, tool_name):
    secret = "card 4111"  # Not a literal in the `raise` statement, which the traceback quotes.

    @tool(sensitive=True)
    async def work() -> None:
        raise BaseExceptionGroup(secret, [asyncio.CancelledError()])

    async def run_session():
        llm = KeywordLLM({"Do": ToolCall(tool_name)})
        async with open_session(Agent(tools=[work]), llm=llm, trace=tmp_path) as (session, transport):
            await run_text_turn(session)
        return transport.played_text, session.trace_path.read_text()

    played_text, trace_text = run_virtual(run_session())
    assert played_text == "Go on."
    assert secret not in trace_text + repr(log)
    assert "card=4111" not in trace_text


def test_active_session_is_not_listed_as_idle_and_an_existing_journal_file_becomes_private(tmp_path):
    path = tmp_path / "calls.db"
    path.touch(0o644)

    async def run_session():
        journal = SQLiteJournal(path)
        async with open_session(journal=journal, call_id="a"):
            return await journal.calls(), await journal.calls(idle_for=timedelta(hours=1))

    assert run_virtual(run_session()) == (["a"], [])
    assert path.stat().st_mode & 0o777 == 0o600
