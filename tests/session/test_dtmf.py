"""DTMF input as a user turn, and DTMF input that a tool collects with `ctx.keypad`."""

import asyncio

from cueline import Agent, NoAnswerError, Settings, ToolContext, Trace, tool
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.manual_session import WorkToolLLM, open_session, run_text_turn, use_virtual_time

MENU = "Press one for sales, press two for billing, or press three for anything else at all."


def get_user_texts(session):
    return [message.content for message in session.history if message.role == "user"]


@use_virtual_time
async def test_dtmf_input_is_one_turn_that_ends_at_the_end_key_or_a_timeout():
    async with open_session() as (session, transport):
        await transport.send_dtmf("12#")
        await session.wait_idle()
        await transport.send_dtmf("3")
        await asyncio.sleep(2)
        await transport.send_dtmf("4")
        assert transport.played_text == "All done."
        await session.wait_idle()
    assert get_user_texts(session) == ["(keypad: 12)", "(keypad: 34)"]
    assert transport.played_text == "All done. All done."


@use_virtual_time
async def test_key_press_interrupts_the_agent():
    async with open_session(Agent(greeting=MENU)) as (session, transport):
        await transport.wait_for_word("billing")
        await transport.send_dtmf("2#")
        await session.wait_idle()
    assert transport.played_text == "Press one for sales, press two for All done."


@use_virtual_time
async def test_key_press_does_not_interrupt_if_keys_interrupt_is_false():
    agent = Agent(greeting=MENU, settings=Settings(keys_interrupt=False))
    async with open_session(agent) as (session, transport):
        await transport.wait_for_word("billing")
        await transport.send_dtmf("2#")
        await asyncio.sleep(10)
    assert transport.played_text == f"{MENU} All done."
    assert get_user_texts(session) == ["(keypad: 2)"]


def test_private_keys_reach_only_the_application(tmp_path):
    @use_virtual_time
    async def run_session():
        llm = WorkToolLLM()
        events = []
        agent = Agent(settings=Settings(private_keys=True))
        async with open_session(agent, llm=llm, trace=Trace(tmp_path), call_id="a") as (session, transport):
            session.watch(events.append)
            await transport.send_dtmf("ABCD#")
            await session.wait_idle()
        assert session.keys == "ABCD"
        assert get_user_texts(session) == ["(keypad: 4 keys, withheld)"]
        recorded_text = repr((events, llm.requests)) + session.trace_path.read_text()
        assert not any(key_text in recorded_text for key_text in ("ABCD", "'B'", '"B"'))

    run_session()


def create_keypad_agent(keypad_results, **options):
    async def work(ctx: ToolContext) -> str:
        try:
            keypad_results.append(
                await ctx.keypad("Key in your code, which is on the back of the card.", **options)
            )
        except NoAnswerError as error:
            keypad_results.append(str(error))
        return "checked"

    return Agent(tools=[work])


@use_virtual_time
async def test_tool_dtmf_input_interrupts_the_prompt_and_starts_no_turn():
    keypad_results = []
    async with open_session(create_keypad_agent(keypad_results, digits=4)) as (session, transport):
        session.send_text("Pay.")
        await transport.wait_for_word("which")
        await transport.send_dtmf("4711")
        await session.wait_idle()
    assert keypad_results == ["4711"]
    assert get_user_texts(session) == ["Pay."]
    assert transport.played_text == "Key in your code, All done."
    assert "4711" not in repr(session.history)


@use_virtual_time
async def test_tool_dtmf_input_excludes_the_end_key():
    keypad_results = []
    async with open_session(create_keypad_agent(keypad_results)) as (session, transport):
        await run_text_turn(session)
        await transport.send_dtmf("47#")
    assert keypad_results == ["47"]


@use_virtual_time
async def test_keypad_raises_no_answer_error_on_timeout_or_close():
    keypad_results = []
    async with open_session(create_keypad_agent(keypad_results, wait=5)) as (session, _):
        await run_text_turn(session)
        await asyncio.sleep(6)
    async with open_session(create_keypad_agent(keypad_results, wait=5)) as (session, _):
        await run_text_turn(session)
    assert keypad_results == ["the caller pressed no key", "the call has ended"]


@use_virtual_time
async def test_late_or_excess_private_digits_stay_private():
    keypad_results = []
    llm = WorkToolLLM()
    agent = create_keypad_agent(keypad_results, digits=4, wait=5)
    async with open_session(agent, llm=llm) as (session, transport):
        await run_text_turn(session)
        await transport.send_dtmf("ABCDAB#")
        await asyncio.sleep(10)
    agent = create_keypad_agent(keypad_results, digits=4, wait=5)
    async with open_session(agent, llm=llm) as (session, transport):
        await run_text_turn(session)
        await asyncio.sleep(6)
        await transport.send_dtmf("ABCD")
        await asyncio.sleep(10)
    assert "AB" not in repr([request.messages for request in llm.requests])


@use_virtual_time
async def test_end_key_after_complete_input_does_not_end_the_next_input():
    async def work(ctx: ToolContext) -> list[str]:
        return [await ctx.keypad("Card?", digits=4), await ctx.keypad("Code?", digits=3)]

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
        await transport.send_dtmf("1234#")
        await transport.send_dtmf("567#")
        await asyncio.sleep(5)
    assert session.history[-2].content == '["1234","567"]'
    assert get_user_texts(session) == ["Do it."]


@use_virtual_time
async def test_short_input_is_requested_once_more_and_then_fails_the_tool():
    async def work(ctx: ToolContext) -> str:
        return await ctx.keypad("Code?", digits=4, or_fail="No code.")

    async with open_session(Agent(tools=[work])) as (session, transport):
        for attempts in [("12#", "123#"), ("12#", "1234")]:
            await run_text_turn(session)
            for digits in attempts:
                await transport.send_dtmf(digits)
                await session.wait_idle()
    assert [message.content for message in session.history if message.role == "tool"] == [
        "Failed: No code.",
        "1234",
    ]


@use_virtual_time
async def test_user_turn_resets_the_keypad_timeout_and_the_filler_follows_the_input():
    @tool(filler="Charging it.")
    async def work(ctx: ToolContext) -> str:
        await ctx.keypad("Card?", digits=2, wait=5)
        await asyncio.sleep(2)
        return "paid"

    llm = KeywordLLM({"Do": build_tool_call("work"), "paid": "Paid.", "": "Take your time."})
    async with open_session(Agent(tools=[work]), llm=llm) as (session, transport):
        await run_text_turn(session)
        await asyncio.sleep(4)
        await run_text_turn(session, "Let me find my wallet.")
        await asyncio.sleep(4)
        await transport.send_dtmf("12")
        await session.wait_idle()
    assert transport.played_text == "Card? Take your time. Charging it. Paid."


@use_virtual_time
async def test_private_digits_in_slow_groups_stay_private():
    async def work(ctx: ToolContext) -> int:
        await ctx.keypad("Card?", digits=16, or_fail="No card.")

    llm = KeywordLLM({"Do": build_tool_call("work")})
    async with open_session(Agent(tools=[work]), llm=llm) as (session, transport):
        await run_text_turn(session)
        for _ in range(4):
            await transport.send_dtmf("ABCD")
            await asyncio.sleep(3.2)
    assert "ABCD" not in repr(session.history)
