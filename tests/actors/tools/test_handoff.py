"""Handoffs between agents, and updates of the active agent during a session."""

import asyncio

import pytest

from cueline import Agent, ChatMessage, Handoff, Settings, ToolCall, ToolContext, Verbatim, tool
from cueline.events import AgentChanged
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FakeTTS, KeywordLLM, UnresponsiveLLM, build_tool_call
from tests.support.manual_session import collect_events, open_session, run_text_turn, use_virtual_time


def create_tool(name, delay_seconds, result, **options):
    async def run_tool():
        await asyncio.sleep(delay_seconds)
        return result

    return tool(run_tool, name=name, **options)


def create_billing_agent(responses=None, **agent_options):
    llm = KeywordLLM(responses or {"": "Billing here."})
    return Agent(name="billing", instructions="Do the billing.", llm=llm, tts=FakeTTS(), **agent_options)


@use_virtual_time
async def test_handoff_switches_instructions_tools_llm_and_tts():
    second_agent = create_billing_agent(tools=[create_tool("refund", 0, "ok")])
    first_agent = Agent(instructions="Reception.", handoffs=[second_agent])
    llm = KeywordLLM({"bill": build_tool_call("transfer_to_billing")})
    async with open_session(first_agent, llm=llm) as (session, transport):
        change_events = collect_events(session, AgentChanged)
        await run_text_turn(session, "My bill.")
        assert session.agent is second_agent
    [request] = second_agent.llm.requests
    assert [message.content for message in request.messages[:2]] == ["Do the billing.", "My bill."]
    assert [spec.name for spec in request.tools] == ["refund"]
    assert transport.played_text == "Billing here."
    assert "Billing here." in second_agent.tts.texts
    assert change_events == [AgentChanged("billing")]


@use_virtual_time
async def test_greeting_replaces_the_handoff_reply_once_per_session():
    first_agent = Agent(name="front", handoffs=lambda: [second_agent])
    second_agent = create_billing_agent(
        {"back": build_tool_call("transfer_to_front"), "": "Again."}, greeting="Hi.", handoffs=[first_agent]
    )
    llm = KeywordLLM({"bill": build_tool_call("transfer_to_billing")})
    async with open_session(first_agent, llm=llm) as (session, transport):
        for text in ("My bill.", "Go back.", "My bill again."):
            await run_text_turn(session, text)
    assert transport.played_text == "Hi. Go on. Again."


@pytest.mark.parametrize(("handoff_seconds", "booking_seconds"), [(1, 2), (2, 1), (1, 1)])
def test_new_agent_reports_a_batch_once_in_any_completion_order(handoff_seconds, booking_seconds):
    second_agent = create_billing_agent()
    first_agent = Agent(
        tools=[
            create_tool("move", handoff_seconds, second_agent),
            create_tool("book", booking_seconds, "row 7"),
        ]
    )

    async def run_session():
        llm = KeywordLLM({"Do": [build_tool_call("move"), build_tool_call("book")]})
        async with open_session(first_agent, llm=llm) as (session, transport):
            await run_text_turn(session)
        return transport.played_text

    assert run_virtual(run_session()) == "Billing here."
    assert "row 7" in [message.content for message in second_agent.llm.requests[-1].messages]


@use_virtual_time
async def test_handoff_survives_an_interruption_and_the_new_agent_answers_the_open_turn():
    second_agent = create_billing_agent()
    first_agent = Agent(tools=[create_tool("move", 2, Handoff(second_agent, "row 7"))])
    llm = KeywordLLM({"Do": build_tool_call("move")})
    async with open_session(first_agent, llm=llm) as (session, transport):
        session.send_text("Do it.")
        await asyncio.sleep(1.5)
        await transport.send_utterance("And what about my last invoice?")
        await session.wait_idle()
    assert transport.played_text == "Billing here."
    assert {"And what about my last invoice?", "row 7"} <= {message.content for message in session.history}


@use_virtual_time
async def test_ledger_persists_across_a_handoff():
    booked_days = []

    async def book(day: str) -> str:
        booked_days.append(day)
        await asyncio.sleep(3)
        return "row 7"

    second_agent = create_billing_agent(
        {"again": build_tool_call("book", day="Monday"), "row 7": "Booked."}, tools=[book]
    )
    llm = KeywordLLM({"Do": build_tool_call("book", day="Monday")})
    async with open_session(Agent(tools=[book]), llm=llm) as (session, transport):
        session.send_text("Do it.")
        await asyncio.sleep(1)
        session.hand_off(second_agent)
        await session.wait_idle()
        assert transport.played_text == "One moment. Booked."
        await run_text_turn(session, "Book it again.")
    assert booked_days == ["Monday"]


@use_virtual_time
async def test_on_enter_can_await_speech_and_instruct_the_single_reply():
    async def on_enter(session):
        await session.say("One moment while I open your account, which takes a little while on this system.")
        await asyncio.sleep(0.5)
        session.reply("They owe 40.")

    second_agent = create_billing_agent(on_enter=on_enter)
    async with open_session(Agent(tools=[create_tool("work", 0, second_agent)])) as (session, transport):
        await run_text_turn(session)
    [request] = second_agent.llm.requests
    assert request.messages[-1].content == "They owe 40."
    assert transport.played_text.endswith("system. Billing here.")


@pytest.mark.parametrize("failure", ["hang", "raise"])
def test_on_enter_that_hangs_or_raises_does_not_block_the_reply(failure):
    async def on_enter(session):
        if failure == "raise":
            raise TypeError("injected failure")
        await asyncio.Event().wait()

    async def run_session():
        first_agent = Agent(tools=[create_tool("work", 0, create_billing_agent(on_enter=on_enter))])
        async with open_session(first_agent) as (session, transport):
            await run_text_turn(session)
        return transport.played_text

    assert run_virtual(run_session()) == "Billing here."


@use_virtual_time
async def test_verbatim_result_uses_the_new_agents_tts():
    second_agent = create_billing_agent()
    first_agent = Agent(tools=[create_tool("work", 0, Handoff(second_agent, Verbatim("Row 7.")))])
    async with open_session(first_agent) as (session, transport):
        await run_text_turn(session)
    assert transport.played_text == "Row 7."
    assert second_agent.llm.requests == []
    assert "Row 7." in second_agent.tts.texts


@use_virtual_time
async def test_read_only_tool_cannot_hand_off():
    first_agent = Agent(tools=[create_tool("work", 0, create_billing_agent(), read_only=True)])
    async with open_session(first_agent) as (session, _):
        await run_text_turn(session)
        assert session.agent is first_agent
    assert session.history[2].content.startswith("Failed")


@use_virtual_time
async def test_tool_result_is_reported_when_the_handoff_fails():
    invalid_agent = Agent(name="broken", llm=object())
    first_agent = Agent(tools=[create_tool("work", 0, Handoff(invalid_agent, "row 7"))])
    async with open_session(first_agent) as (session, transport):
        await run_text_turn(session)
    assert session.history[2].content.startswith("row 7\nThe call could NOT be handed over")
    assert transport.played_text == "All done."


@use_virtual_time
async def test_handoff_loop_ends_at_the_tool_step_limit():
    class HandoffLoopLLM:
        async def generate(self, request):
            yield build_tool_call(request.tools[0].name) if request.may_call else "I cannot help."

    agent_a = Agent(name="a", handoffs=lambda: [agent_b])
    agent_b = Agent(name="b", handoffs=[agent_a])
    async with open_session(agent_a, llm=HandoffLoopLLM()) as (session, transport):
        await run_text_turn(session)
    assert transport.played_text == "I cannot help."


@use_virtual_time
async def test_update_makes_an_open_draft_stale():
    class InstructionsEchoLLM:
        async def generate(self, request):
            await asyncio.sleep(0.05)
            yield f"{request.messages[0].content} {len(request.tools)}."

    async with open_session(Agent(instructions="Old"), llm=InstructionsEchoLLM()) as (session, transport):
        await transport.send_utterance("What is it?")
        await asyncio.sleep(0.15)
        session.update(instructions="New", tools=[create_tool("work", 0, "")])
        await session.wait_idle()
    assert transport.played_text == "New 1."


@use_virtual_time
async def test_removed_tool_completes_and_is_reported():
    async def work(ctx: ToolContext) -> str:
        ctx.session.update(tools=[])
        await asyncio.sleep(1)
        return "row 7"

    async with open_session(Agent(greeting="Hi.", tools=[work])) as (session, transport):
        await session.wait_idle()
        await run_text_turn(session)
        with pytest.raises(ValueError, match="taken"):
            session.update(tools=[work, work])
    assert transport.played_text == "Hi. All done."


def test_handoff_targets_sensitive_tool_call_in_initial_history_is_not_traced(tmp_path):
    payment_agent = Agent(name="till", tools=[create_tool("pay", 0, "", sensitive=True)])
    payment_tool_call = ToolCall("pay", '{"card": "4111"}', "a")
    history = [
        ChatMessage("assistant", "", (payment_tool_call,)),
        ChatMessage("tool", "card 4111", call_id="a"),
    ]

    async def run_session():
        agent = Agent(handoffs=[payment_agent])
        async with open_session(agent, history=history, trace=tmp_path) as (session, _):
            await run_text_turn(session)
        return session

    session = run_virtual(run_session())
    assert "4111" in repr(session.history)
    assert "4111" not in session.trace_path.read_text()


@use_virtual_time
async def test_update_persists_after_a_handoff_back_to_the_agent():
    first_agent = Agent(instructions="Unverified.")
    async with open_session(first_agent) as (session, _):
        session.update(instructions="Verified.")
        session.hand_off(create_billing_agent())
        session.hand_off(first_agent)
        assert session.agent.instructions == "Verified."


@use_virtual_time
async def test_update_in_on_enter_adds_no_reply():
    async def on_enter(session):
        session.update(instructions="VIP.")
        await asyncio.sleep(0.5)
        session.reply("Offer a reminder.")

    second_agent = create_billing_agent(on_enter=on_enter)
    first_agent = Agent(tools=[create_tool("work", 0, (second_agent, "row 7"))])
    async with open_session(first_agent) as (session, transport):
        await run_text_turn(session)
        await asyncio.sleep(5)
    assert transport.played_text == "Billing here."


@use_virtual_time
async def test_settings_are_inherited_per_field():
    async with open_session(Agent(settings=Settings(private_keys=True))) as (session, transport):
        session.hand_off(create_billing_agent(settings=Settings(write_wait_ms=1000)))
        await transport.send_dtmf("1234#")
        await session.wait_idle()
    assert session.history[0].content == "(keypad: 4 keys, withheld)"


@use_virtual_time
async def test_handoff_targets_write_in_initial_history_is_not_repeated():
    refund_count = 0

    async def refund() -> None:
        nonlocal refund_count
        refund_count += 1

    second_agent = create_billing_agent({"Refund me": build_tool_call("refund"), "": "Done."}, tools=[refund])
    tool_call_message = ChatMessage("assistant", "", (ToolCall("refund", "{}", "a"),))
    history = [tool_call_message, ChatMessage("tool", "Refunded.", call_id="a")]
    async with open_session(history=history) as (session, _):
        session.hand_off(second_agent)
        await run_text_turn(session, "Refund me.")
    assert refund_count == 0
    assert session.history[-2].content.startswith("NOT run")


@use_virtual_time
async def test_new_agent_does_not_wait_for_an_llm_that_has_already_failed():
    async with open_session(llm=[UnresponsiveLLM(), KeywordLLM({})]) as (session, transport):
        await run_text_turn(session)
        session.hand_off(Agent())
        turn_start_ms = transport.now()
        await run_text_turn(session)
    assert transport.played_words[-2].start - turn_start_ms < 500


@pytest.mark.parametrize("fields", [{"llm": "gpt-4o"}, {"instructions": ["a"]}, {"tools": print}])
def test_invalid_agent_field_raises_an_error_that_names_it(fields):
    with pytest.raises(TypeError, match=f"{next(iter(fields))} must be"):
        Agent(**fields)


def test_resumed_session_runs_on_enter_again_without_the_greeting(tmp_path):
    resumed_flags = []

    async def on_enter(session):
        resumed_flags.append(session.resumed)

    async def run_session():
        agent = Agent(greeting="Hello.", on_enter=on_enter)
        async with open_session(agent, journal=tmp_path / "calls.db", call_id="a") as (session, transport):
            await session.wait_idle()
        return transport.played_text

    assert [run_virtual(run_session()) for _ in range(2)] == ["Hello.", "All done."]
    assert resumed_flags == [False, True]
