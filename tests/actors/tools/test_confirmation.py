"""Tools that require confirmation. The fake LLM requests the tool call whatever the user answers."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from cueline import Agent, ToolError, Transcript, tool
from cueline.simulator import run_virtual
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time

CONFIRMATION_PROMPT = "I will pay 40 dollars to the electricity company. Is that right?"


@asynccontextmanager
async def open_payment_session(confirm="I will pay {amount} dollars to the electricity company."):
    """Yield a session in which the user has requested a payment, its transport, the payments and the LLM."""
    paid_amounts = []

    @tool(confirm=confirm)
    async def pay(amount: int) -> str:
        paid_amounts.append(amount)
        return "receipt"

    llm = KeywordLLM(
        {
            "receipt": "Paid.",
            "NOT run": "",
            "fifty": build_tool_call("pay", amount=50),
            "": build_tool_call("pay", amount=40),
        }
    )
    async with open_session(Agent(tools=[pay]), llm=llm) as (session, transport):
        await transport.send_utterance("Pay my bill.")
        yield session, transport, paid_amounts, llm


async def send_answer(session, transport, text):
    await transport.send_utterance(text)
    await asyncio.sleep(1)
    await session.wait_idle()


@use_virtual_time
async def test_plain_yes_runs_the_confirmed_tool_call_without_an_llm_request():
    async with open_payment_session() as (session, transport, paid_amounts, llm):
        await session.wait_idle()
        assert transport.played_text == CONFIRMATION_PROMPT
        assert paid_amounts == []
        await send_answer(session, transport, "Yes, please.")
    assert transport.played_text == f"{CONFIRMATION_PROMPT} Paid."
    assert paid_amounts == [40]
    assert len(llm.requests) == 2


@pytest.mark.parametrize(
    ("text", "expected_run_count"),
    [
        ("Yes, that is the one for the flat.", 1),
        ("Go ahead.", 1),
        ("Okay.", 1),
        ("Um, yes, book it.", 1),
        ("Okay, I'll wait.", 0),
        ("okay so what was the amount", 0),
        ("Right, I want to talk to a human.", 0),
        ("No.", 0),
        ("Yes, no, wait.", 0),
        ("Yes, but not until Friday.", 0),
        ("That's not right.", 0),
        ("Right, how much was it?", 0),
        ("Thanks.", 0),
        ("Hmm.", 0),
    ],
)
def test_only_an_affirmative_answer_confirms_the_tool_call(text, expected_run_count):
    async def run_session():
        async with open_payment_session() as (session, transport, paid_amounts, _):
            await session.wait_idle()
            await send_answer(session, transport, text)
        return paid_amounts

    assert len(run_virtual(run_session())) == expected_run_count


@use_virtual_time
async def test_yes_before_the_arguments_are_played_does_not_confirm():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await transport.wait_for_word("pay")
        await send_answer(session, transport, "Yes go ahead and do it.")
        assert transport.played_text.endswith(CONFIRMATION_PROMPT)
        assert paid_amounts == []
        await send_answer(session, transport, "Yes.")
    assert paid_amounts == [40]


@use_virtual_time
async def test_yes_during_the_closing_question_confirms():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await transport.wait_for_word("that")
        await send_answer(session, transport, "Yes.")
    assert paid_amounts == [40]


@use_virtual_time
async def test_changed_arguments_need_a_new_confirmation():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await session.wait_idle()
        await send_answer(session, transport, "Yes, fifty.")
        assert "pay 50 dollars" in transport.played_text
        assert paid_amounts == []
        await send_answer(session, transport, "Yes.")
    assert paid_amounts == [50]


@use_virtual_time
async def test_yes_after_another_agent_utterance_does_not_confirm():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await session.wait_idle()
        await session.say("Are you still there?")
        await send_answer(session, transport, "Yes.")
    assert transport.played_text.count(CONFIRMATION_PROMPT) == 2
    assert paid_amounts == []


@use_virtual_time
async def test_interim_yes_that_the_final_corrects_does_not_confirm():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await session.wait_idle()
        await transport.send_speech(400, Transcript("yes", final=False))
        await asyncio.sleep(1.2)
        transport.stt.send_transcript(Transcript("Less.", final=True))
        await asyncio.sleep(10)
    assert paid_amounts == []


@use_virtual_time
async def test_retraction_right_after_a_yes_prevents_the_tool_call():
    async with open_payment_session() as (session, transport, paid_amounts, _):
        await session.wait_idle()
        await transport.send_utterance("Yes.")
        await asyncio.sleep(0.4)
        await send_answer(session, transport, "Actually wait.")
    assert paid_amounts == []


@use_virtual_time
async def test_one_confirmation_permits_one_execution():
    async with open_payment_session() as (session, transport, paid_amounts, llm):
        await session.wait_idle()
        await send_answer(session, transport, "Yes.")
        llm.responses[""] = build_tool_call("pay", amount=40, again=True)
        await send_answer(session, transport, "Yes do that.")
    assert paid_amounts == [40]


@use_virtual_time
async def test_confirm_function_builds_the_prompt():
    def build_prompt(amount):
        return f"{amount / 2:.0f} each?"

    async with open_payment_session(build_prompt) as (session, transport, _, _):
        await session.wait_idle()
    assert transport.played_text == "20 each?"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"confirm": "Pay {sum}?"}, "none of its parameters"),
        ({"confirm": True}, "words to read back"),
        ({"confirm": lambda total: ""}, "by name"),
        ({"confirm": "Pay?", "read_only": True}, "nothing to confirm"),
    ],
)
def test_invalid_confirm_option_raises_at_tool_definition(options, expected_message):
    def pay(amount: int) -> None: ...

    with pytest.raises(ValueError, match=expected_message):
        tool(pay, **options)


@pytest.mark.parametrize("final_delay_seconds", [1, 3, 6])
def test_early_yes_with_a_late_final_does_not_confirm(final_delay_seconds):
    async def run_session():
        async with open_payment_session() as (_, transport, paid_amounts, _):
            await transport.wait_for_word("dollars")
            await transport.send_speech(300)
            await asyncio.sleep(final_delay_seconds)
            transport.stt.send_transcript(Transcript("Yes.", final=True))
            await asyncio.sleep(20)
        return paid_amounts

    assert run_virtual(run_session()) == []


@use_virtual_time
async def test_typed_yes_runs_the_tool_immediately():
    async with open_payment_session() as (session, _, paid_amounts, _):
        await session.wait_idle()
        session.send_text("Yes.")
        await asyncio.sleep(0.01)
        assert paid_amounts == [40]


class Cart:
    def __init__(self):
        self.total = 0
        self.paid_amounts = []

    @tool(repeatable=True)
    async def add(self) -> str:
        await asyncio.sleep(0.5)
        self.total += 7
        return "added"

    def build_summary(self) -> str:
        if not self.total:
            raise ToolError("The cart is empty.")
        return f"That is {self.total} dollars."

    @tool(confirm=build_summary)
    async def pay(self) -> str:
        self.paid_amounts.append(self.total)
        return "receipt"


@pytest.mark.parametrize("tool_names", [("add", "pay"), ("pay", "add")])
def test_prompt_that_changes_before_the_tool_starts_needs_a_new_confirmation(tool_names):
    async def run_session():
        cart = Cart()
        llm = KeywordLLM(
            {
                "salad": [*map(build_tool_call, tool_names)],
                "Pay": build_tool_call("pay"),
                "empty": "Empty.",
                "": "Fine.",
            }
        )
        async with open_session(Agent(tools=[cart.add, cart.pay]), llm=llm) as (session, transport):
            for text in ("Pay.", "One salad.", "Yes, and another salad."):
                await run_text_turn(session, text)
            assert cart.paid_amounts == []
            await run_text_turn(session, "Yes.")
        return transport.played_text, cart.paid_amounts

    prompts = "Fine. That is 7 dollars. Is that right? Fine. That is 14 dollars. Is that right?"
    assert run_virtual(run_session()) == (f"Empty. {prompts} Fine.", [14])


@use_virtual_time
async def test_confirm_function_receives_the_session():
    def build_prompt(session):
        return f"For {len(session.history)} message?"

    async with open_payment_session(build_prompt) as (session, transport, _, _):
        await session.wait_idle()
    assert transport.played_text == "For 1 message?"
