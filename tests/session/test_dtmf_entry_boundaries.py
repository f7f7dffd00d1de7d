"""Card numbers that span several DTMF entries, and entries that exceed a tool's expected length."""

import asyncio

import pytest

from cueline import Agent, NoAnswerError, ToolContext
from cueline.session.card_numbers import CardNumberDetector
from cueline.simulator.fakes import KeywordLLM, build_tool_call
from tests.support.manual_session import open_session, run_text_turn, use_virtual_time


@pytest.mark.parametrize(
    ("entries", "expected_public_entries"),
    [
        (" ".join("4012888888881881123"), "4 0 1 2 8 8 8 8"),
        ("424242 424242 4242", "424242"),
        ("40 12 88 88 88 88 18 81", "40 12 88 88"),
        ("4 012888 888881881", "4 012888"),
        ("4012888888 881 881", "4012888888"),
        ("4012888888881881 1 2 3", "1"),
        ("2 4155550123 1", "2 4155550123 1"),
        ("2 3 12345678", "2 3 12345678"),
        ("1234 7890 0123", "1234 7890 0123"),
    ],
)
def test_account_digits_are_private_in_any_grouping(entries, expected_public_entries):
    detector = CardNumberDetector()
    public_entries = [entry for entry in entries.split() if not detector.classify_entry(entry)]
    assert public_entries == expected_public_entries.split()


async def collect_amount(entries, *, key_interval_seconds=0.0):
    """Key in `entries` for a tool that expects 3 digits. Return its results and the later user turns."""
    results = []

    async def pay(ctx: ToolContext) -> str:
        try:
            results.append(await ctx.keypad("Amount?", digits=3, private=False))
        except NoAnswerError as error:
            results.append(str(error))
        await asyncio.sleep(5)
        return "Finished."

    llm = KeywordLLM({"Pay": build_tool_call("pay")})
    async with open_session(Agent(tools=[pay]), llm=llm) as (session, transport):
        await run_text_turn(session, "Pay.")
        for entry in entries:
            for key in entry:
                await transport.send_dtmf(key)
                await asyncio.sleep(key_interval_seconds)
            await asyncio.sleep(2)
        await asyncio.sleep(10)
    turns = [message.content for message in session.history if message.role == "user"]
    return results, turns[1:]


@pytest.mark.parametrize("key_interval_seconds", [0, 1.5])
@use_virtual_time
async def test_overlong_entry_is_requested_again(key_interval_seconds):
    assert await collect_amount(["1500#", "151"], key_interval_seconds=key_interval_seconds) == (["151"], [])


@use_virtual_time
async def test_second_overlong_entry_raises_no_answer_error():
    assert await collect_amount(["1500#", "1500"]) == (["the caller keyed in too many digits"], [])


@use_virtual_time
async def test_late_digit_becomes_a_turn_and_late_end_key_is_ignored():
    assert await collect_amount(["150", "0"]) == (["150"], ["(keypad: 0)"])
    assert await collect_amount(["150", "#"]) == (["150"], [])
