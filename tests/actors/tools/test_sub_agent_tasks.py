"""Sub-agent tasks: a tool calls `ctx.run` to have another agent collect a value."""

import asyncio
from dataclasses import dataclass

from cueline import Agent, HangUp, NoAnswerError, ToolContext, ToolError, tool
from cueline.simulator.fakes import FakeTTS, KeywordLLM, build_tool_call
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


@dataclass
class Address:
    street: str
    number: int


def create_sub_agent(question, **responses):
    llm = KeywordLLM({**responses, "never mind": build_tool_call("give_up")})
    return Agent(instructions="Collect it.", greeting=question, llm=llm)


def create_email_agent():
    return create_sub_agent("Your email?", ada=build_tool_call("finish", value="ada@example.com"))


@use_virtual_time
async def test_sub_agent_returns_a_typed_value_and_retries_an_invalid_one():
    addresses = []
    address_agent = create_sub_agent(
        "Where to?",
        Mill=build_tool_call("finish", value={"street": "Mill Lane"}),
        Seven=build_tool_call("finish", value={"street": "Mill Lane", "number": "7"}),
        NOT="Which number?",
    )

    async def work(ctx: ToolContext) -> str:
        addresses.append(await ctx.run(address_agent, Address))
        return "sent"

    parent_agent = Agent(tools=[work])
    async with open_session(parent_agent) as (session, transport):
        for text in ("Send it.", "Mill Lane.", "Seven."):
            await run_text_turn(session, text)
            assert session.agent is parent_agent
    assert addresses == [Address("Mill Lane", 7)]
    assert transport.played_text == "Where to? Which number? All done."


@use_virtual_time
async def test_tool_timeout_and_filler_are_suspended_during_the_task():
    @tool(timeout=2, filler="Hold on.")
    async def work(ctx: ToolContext) -> str:
        return await ctx.run(create_email_agent())

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
        await asyncio.sleep(60)
        await run_text_turn(session, "It is ada.")
    assert transport.played_text == "Your email? All done."
    assert session.history[-2].content == "ada@example.com"


@use_virtual_time
async def test_tool_timeout_resumes_after_the_task():
    @tool(timeout=2)
    async def work(ctx: ToolContext) -> None:
        await asyncio.sleep(1.5)
        await ctx.run(create_email_agent())
        await asyncio.sleep(1.5)

    llm = KeywordLLM({"Do": build_tool_call("work"), "unknown": "Unconfirmed."})
    async with open_session(Agent(tools=[work]), llm=llm) as (session, transport):
        await run_text_turn(session)
        await run_text_turn(session, "It is ada.")
    assert "Unconfirmed." in transport.played_text


@use_virtual_time
async def test_concurrent_tasks_run_sequentially():
    async def ask_email(ctx: ToolContext) -> str:
        return await ctx.run(create_email_agent())

    async def ask_count(ctx: ToolContext) -> int:
        return await ctx.run(create_sub_agent("How many?", Three=build_tool_call("finish", value=3)), int)

    llm = KeywordLLM({"Do": [build_tool_call("ask_email"), build_tool_call("ask_count")], "3": "Both done."})
    async with open_session(Agent(tools=[ask_email, ask_count]), llm=llm) as (session, transport):
        await run_text_turn(session)
        assert transport.played_text == "Your email?"
        await run_text_turn(session, "It is ada.")
        await run_text_turn(session, "Three.")
    assert transport.played_text == "Your email? How many? Both done."


@use_virtual_time
async def test_tasks_can_be_nested():
    async def ask_email(ctx: ToolContext) -> str:
        return await ctx.run(create_email_agent())

    llm = KeywordLLM({"Sure": build_tool_call("ask_email"), "@": build_tool_call("finish", value="got it")})

    async def work(ctx: ToolContext) -> str:
        return await ctx.run(Agent(greeting="A receipt?", tools=[ask_email], llm=llm))

    async with open_session(Agent(tools=[work])) as (session, transport):
        for text in ("Do it.", "Sure, send one.", "It is ada."):
            await run_text_turn(session, text)
    assert transport.played_text == "A receipt? Your email? All done."


@use_virtual_time
async def test_hang_up_raises_no_answer_error_in_active_and_queued_tasks():
    released_indexes = []

    async def work(ctx: ToolContext, index: int) -> None:
        try:
            await ctx.run(create_email_agent())
        except NoAnswerError as error:
            released_indexes.append(index)
            raise ToolError(str(error)) from None

    llm = KeywordLLM({"Do": [build_tool_call("work", index=1), build_tool_call("work", index=2)]})
    async with open_session(Agent(tools=[work]), llm=llm) as (session, transport):
        await run_text_turn(session)
        hang_up_ms = transport.now()
        transport.disconnect()
        await session.wait_closed()
    assert released_indexes == [1, 2]
    assert transport.now() == hang_up_ms
    assert [message.content for message in session.history if message.role == "tool"] == [
        "Failed: the call has ended"
    ] * 2


@use_virtual_time
async def test_unhandled_give_up_makes_the_write_result_unknown():
    async def work(ctx: ToolContext) -> str:
        return await ctx.run(create_email_agent())

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
        await run_text_turn(session, "Oh, never mind.")
    assert session.history[-2].content.startswith(
        "Outcome unknown: it stopped midway because the caller gave"
    )
    assert transport.played_text == "Your email? All done."


@use_virtual_time
async def test_tool_can_hang_up_after_its_task():
    async def work(ctx: ToolContext) -> HangUp:
        await ctx.run(create_email_agent())
        return HangUp("Goodbye.")

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
        session.send_text("It is ada.")
        await asyncio.wait_for(session.wait_closed(), 10)
    assert transport.played_text == "Your email? Goodbye."


@use_virtual_time
async def test_sub_agent_without_a_greeting_generates_its_question():
    async def work(ctx: ToolContext) -> str:
        return await ctx.run(Agent(instructions="Ask for the email.", llm=KeywordLLM({"": "Email, please?"})))

    async with open_session(Agent(tools=[work])) as (session, transport):
        await run_text_turn(session)
        assert transport.played_text == "Email, please?"


@use_virtual_time
async def test_tool_result_that_arrives_during_the_task_is_reported_once():
    async def book() -> str:
        await asyncio.sleep(3)
        return "row 7"

    async def work(ctx: ToolContext) -> str:
        return await ctx.run(
            create_sub_agent(
                "Your email?", ada=build_tool_call("finish", value="a@b.c"), row="You have row 7."
            )
        )

    llm = KeywordLLM({"Book": build_tool_call("book"), "Mail": build_tool_call("work"), "@": "Mailed."})
    async with open_session(Agent(tools=[book, work]), llm=llm) as (session, transport):
        session.send_text("Book it.")
        await asyncio.sleep(1)
        await run_text_turn(session, "Mail it.")
        await run_text_turn(session, "It is ada.")
    assert transport.played_text == "Your email? You have row 7. Mailed."


@use_virtual_time
async def test_sub_agent_inherits_the_parents_tts_and_text_transform():
    async def work(ctx: ToolContext) -> str:
        return await ctx.run(Agent(greeting="Your email?"))

    tts = FakeTTS()
    async with open_session() as (session, transport):
        session.hand_off(Agent(tools=[work], tts=tts, shape=str.upper))
        await run_text_turn(session)
    assert transport.played_text == "YOUR EMAIL?"
    assert tts.texts.count("YOUR EMAIL?") == 1


@use_virtual_time
async def test_handoff_also_ends_a_queued_task():
    async def work(ctx: ToolContext, index: int) -> str:
        return await ctx.run(create_email_agent(), or_fail="none")

    llm = KeywordLLM(
        {"Do": [build_tool_call("work", index=1), build_tool_call("work", index=2)], "none": "Sorry."}
    )
    async with open_session(Agent(tools=[work]), llm=llm) as (session, transport):
        await run_text_turn(session)
        session.hand_off(Agent(greeting="Boss here."))
        await asyncio.sleep(10)
    assert transport.played_text == "Your email? Boss here. Sorry."
