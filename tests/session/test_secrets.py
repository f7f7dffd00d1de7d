"""Secrets must not appear in a session's journal, trace, log or events."""

import asyncio
import base64
from contextlib import asynccontextmanager

import pytest

from cueline import Agent, KeyPressed, Settings, ToolCall, ToolContext, ToolError, Trace, events, tool
from cueline.messages.session import Interrupted
from cueline.simulator.fakes import SPEECH_FRAME, CommandLLM, KeywordLLM, wait_until
from cueline.trace import read_trace
from cueline.trace.replay import replay
from tests.support.clinic import get_history_tool_outputs, inject_crash, read_events
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time

CARD_NUMBER = "4111-2222-3333"
RECEIPT = "receipt-of-mine"


@pytest.fixture
def open_audited_session(tmp_path, log):
    """Return an `open_session` that enables the journal and the trace, and searches for `secrets` on exit."""

    @asynccontextmanager
    async def open_and_audit(agent, secrets=(CARD_NUMBER, RECEIPT), **options):
        storage_options = {
            "journal": tmp_path / "calls.db",
            "trace": Trace(tmp_path, audio=True),
            "call_id": "c1",
        }
        session_options = {"llm": CommandLLM(pay={"card": CARD_NUMBER})} | storage_options | options
        async with open_session(agent, **session_options) as (session, transport):
            yield session, transport
        texts_by_source = {
            path.name: path.read_bytes().decode(errors="replace") for path in tmp_path.iterdir()
        }
        assert {"calls.db", "c1.jsonl"} <= texts_by_source.keys()
        texts_by_source |= {"log": "".join(log), "events": repr(await read_events(session, object))}
        for source, text in texts_by_source.items():
            assert [secret for secret in secrets if secret in text] == [], source
        assert (await asyncio.to_thread(replay, session.trace_path)).difference is None

    return open_and_audit


@tool(sensitive=True)
async def pay(ctx: ToolContext, card: str) -> str:
    ctx.progress(f"Charging {card}")
    ctx.reply(f"Mention {RECEIPT}")
    await asyncio.sleep(1)
    if ctx.userdata:
        raise ctx.userdata(f"{RECEIPT} for {card}")
    return f"{RECEIPT} for {card}"


@pytest.mark.parametrize("error_type", [None, ToolError, RuntimeError])
@use_virtual_time
async def test_sensitive_tool_call_reaches_only_the_llm_and_the_history(open_audited_session, error_type):
    llm = CommandLLM(pay={"card": CARD_NUMBER})
    async with open_audited_session(Agent(tools=[pay]), llm=llm, userdata=error_type) as (session, _):
        await run_text_turn(session, "pay")
        await run_text_turn(session, "pay")
    for text in (repr(llm.requests[-1]), repr(session.history)):
        assert CARD_NUMBER in text
    assert (f"{RECEIPT} for {CARD_NUMBER}" in get_history_tool_outputs(session)[0]) == (
        error_type is not RuntimeError
    )
    assert get_history_tool_outputs(session)[1].startswith("Failed" if error_type is ToolError else "NOT run")


@pytest.mark.parametrize(
    "arguments_by_tool",
    [{"pay": {"card": [CARD_NUMBER]}}, {"pay": {CARD_NUMBER: 1}}, {"pya": {"card": CARD_NUMBER}}],
)
@use_virtual_time
async def test_malformed_sensitive_tool_call_is_redacted(open_audited_session, arguments_by_tool):
    llm = CommandLLM(**arguments_by_tool)
    async with open_audited_session(Agent(tools=[pay]), llm=llm) as (session, _):
        await run_text_turn(session, *arguments_by_tool)
    assert get_history_tool_outputs(session)[0].startswith("NOT run")


@pytest.mark.parametrize("has_paid", [True, False])
@use_virtual_time
async def test_sensitive_tool_call_from_an_agent_without_the_tool_is_redacted(open_audited_session, has_paid):
    async with open_audited_session(Agent(tools=[pay], handoffs=[Agent(name="desk")])) as (session, _):
        if has_paid:
            await run_text_turn(session, "pay")
        await run_text_turn(session, "transfer_to_desk")
        await run_text_turn(session, "pay")
    assert "there is no tool named 'pay'" in get_history_tool_outputs(session)[-1]


@use_virtual_time
async def test_provider_error_that_quotes_the_request_is_redacted(open_audited_session):
    class RequestQuotingLLM(CommandLLM):
        async def generate(self, request):
            if CARD_NUMBER in repr(request):
                raise ValueError(f"bad request: {request}")
            async for item in super().generate(request):
                yield item

    llm = RequestQuotingLLM(pay={"card": CARD_NUMBER})
    async with open_audited_session(Agent(tools=[pay]), llm=llm) as (session, transport):
        await run_text_turn(session, "pay")
    assert Settings().language.trouble in transport.played_text


@use_virtual_time
async def test_extra_of_a_sensitive_tool_call_reaches_only_the_model_and_the_history(open_audited_session):
    def get_extras(messages):
        return [tool_call.extra for message in messages for tool_call in message.calls]

    extra = f'{{"reasoning":"charge {CARD_NUMBER}"}}'
    llm = KeywordLLM({"Pay": ToolCall("pay", f'{{"card":"{CARD_NUMBER}"}}', extra=extra)})
    async with open_audited_session(Agent(tools=[pay]), llm=llm) as (first_session, _):
        await run_text_turn(first_session, "Pay.")
    assert get_extras(llm.requests[-1].messages) == get_extras(first_session.history) == [extra]
    assert {event.record.call.extra for event in await read_events(first_session, events.CallChanged)} == {""}
    async with open_audited_session(Agent(tools=[pay]), llm=llm) as (resumed_session, _):
        await resumed_session.wait_idle()
    assert get_extras(llm.requests[-1].messages) == [""]
    import_options = {"call_id": "c2", "history": first_session.history}
    async with open_audited_session(Agent(tools=[pay]), **import_options) as (imported_session, _):
        await run_text_turn(imported_session, "Hello?")
    assert get_extras(imported_session.history) == [extra]


@use_virtual_time
async def test_crash_neither_loses_nor_leaks_a_secret(open_audited_session):
    async with open_audited_session(Agent(tools=[pay])) as (session, _):
        session.send_text("pay")
        await wait_until(lambda: session.state == "working")
        await asyncio.sleep(0.5)
        inject_crash(session, "ToolExecutor", Interrupted)
        await run_text_turn(session, "Hello?")
    assert get_history_tool_outputs(session) == [f"{RECEIPT} for {CARD_NUMBER}"]


@use_virtual_time
async def test_resume_discards_the_secret_and_does_not_repeat_the_write(open_audited_session):
    async with open_audited_session(Agent(tools=[pay])) as (first_session, _):
        await run_text_turn(first_session, "pay")
    async with open_audited_session(Agent(tools=[pay])) as (session, _):
        await run_text_turn(session, "pay")
    assert get_history_tool_outputs(session)[0] == "[withheld]"
    assert get_history_tool_outputs(session)[1].startswith("NOT run")
    import_options = {"call_id": "c2", "history": first_session.history}
    async with open_audited_session(Agent(tools=[pay]), **import_options) as (session, _):
        await run_text_turn(session, "Hello?")
    assert get_history_tool_outputs(session) == get_history_tool_outputs(first_session)


@use_virtual_time
async def test_sub_agent_result_of_a_sensitive_tool_is_redacted(open_audited_session):
    @tool(sensitive=True)
    async def collect(ctx: ToolContext) -> str:
        return await ctx.run(Agent(greeting="Which card?"))

    llm = CommandLLM(finish={"value": CARD_NUMBER})
    async with open_audited_session(Agent(tools=[collect]), llm=llm) as (session, _):
        await run_text_turn(session, "collect")
        await run_text_turn(session, "finish")
    assert get_history_tool_outputs(session)[-1] == CARD_NUMBER


@pytest.mark.parametrize("is_requested_by_tool", [True, False])
@use_virtual_time
async def test_private_keys_and_their_tones_are_not_recorded(open_audited_session, is_requested_by_tool):
    async def unlock(ctx: ToolContext) -> bool:
        return await ctx.keypad("Your PIN?") == pin

    pin = "918273645"
    secrets = (pin, *(f'"key":"{key}"' for key in pin), *(f"key='{key}'" for key in pin))
    agent = Agent(tools=[unlock], settings=Settings(private_keys=not is_requested_by_tool))
    async with open_audited_session(agent, secrets) as (session, transport):
        await run_text_turn(session, "unlock" if is_requested_by_tool else "Hello?")
        for key in f"{pin}#":
            transport.send_input(SPEECH_FRAME)
            transport.send_input(KeyPressed(key))
        await asyncio.sleep(10)
    assert session.keys == pin
    assert get_history_tool_outputs(session) == (["true"] if is_requested_by_tool else [])
    messages = [trace_line.message for trace_line in read_trace(session.trace_path).lines]
    pcm = b"".join(
        base64.b64decode(message["pcm"]) for message in messages if message["type"] == "CallerAudio"
    )
    assert set(pcm) == {0}
