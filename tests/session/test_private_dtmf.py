"""DTMF input that is private although no tool is waiting for it."""

import asyncio
import base64

import pytest

from cueline import Agent, KeyPressed, ToolContext, ToolError, Trace, events
from cueline.messages.turns import DtmfInputUpdated
from cueline.simulator.fakes import SPEECH_FRAME, KeywordLLM, build_tool_call
from cueline.trace import read_trace
from tests.support.clinic import MemoryJournal, inject_crash
from tests.support.manual_session import collect_events, open_session, run_text_turn, use_virtual_time

CARD_NUMBER = "4539578763621486"
LLM_RESPONSES = {"Pay": build_tool_call("pay"), "Choose": build_tool_call("choose")}


async def pay(ctx: ToolContext) -> str:
    await ctx.keypad("PIN?", digits=4)
    raise ToolError("Declined.")


async def choose(ctx: ToolContext) -> str:
    return await ctx.keypad("Which?", private=False)


def open_keypad_session(**options):
    return open_session(Agent(tools=[pay, choose]), llm=KeywordLLM(LLM_RESPONSES), call_id="c1", **options)


async def press_keys(transport, keys):
    """Send a tone before each key. A space is a pause of 4 s, and an underscore one of 16 s."""
    for key in keys:
        if key in " _":
            await asyncio.sleep(4 if key == " " else 16)
        else:
            transport.send_input(SPEECH_FRAME)
            await transport.send_dtmf(key)


def get_dtmf_inputs(session):
    texts = (message.content for message in session.history if message.role == "user")
    dtmf_inputs = (dtmf_input.strip(") ") for text in texts for dtmf_input in text.split("(keypad: ")[1:])
    return ["private" if "withheld" in dtmf_input else dtmf_input for dtmf_input in dtmf_inputs]


def join_keys(key_events):
    return "".join(event.key for event in key_events)


@pytest.mark.parametrize("disruption", ["none", "delay", "crash", "resume", "kill"])
@use_virtual_time
async def test_keys_stay_private_after_a_private_request(disruption):
    journal = MemoryJournal()
    async with open_keypad_session(journal=journal) as (session, transport):
        await run_text_turn(session, "Pay.")
        journal_during_prompt = journal.take_snapshot()
        await transport.send_dtmf("9182#")
        await asyncio.sleep(600 if disruption == "delay" else 1)
        if disruption == "crash":
            inject_crash(session, "TurnDetector", DtmfInputUpdated)
        key_events = collect_events(session, KeyPressed)
        if disruption not in ("resume", "kill"):
            await press_keys(transport, "7364# ")
    if disruption in ("resume", "kill"):
        journal = journal_during_prompt if disruption == "kill" else journal
        async with open_keypad_session(journal=journal) as (session, transport):
            key_events = collect_events(session, KeyPressed)
            await press_keys(transport, "7364# ")
    assert get_dtmf_inputs(session) == ["private"]
    assert join_keys(key_events) == "••••#"
    assert session.keys == "7364"
    assert b"keypad: 7" not in b"".join(journal.rows)


@use_virtual_time
async def test_public_request_applies_only_to_its_own_input():
    async with open_keypad_session() as (session, transport):
        key_events = collect_events(session, KeyPressed)
        await run_text_turn(session, "Pay.")
        await press_keys(transport, "9182 ")
        await run_text_turn(session, "Choose.")
        await press_keys(transport, "12345# 7364#")
    assert join_keys(key_events) == "••••12345#••••#"


@pytest.mark.parametrize(
    ("keys", "expected_inputs", "expected_keys"),
    [
        (f"{CARD_NUMBER}#", ["private"], "453" + "•" * 13 + "#"),
        (CARD_NUMBER, ["private"], "453" + "•" * 13),
        ("4539578763621487#", ["private"], "453" + "•" * 13 + "#"),  # Fails the Luhn check.
        (f"1{CARD_NUMBER}1229#", ["private"], "145" + "•" * 18 + "#"),
        ("4539*5787*6362*1486#", ["private"], "453" + "•" * 16 + "#"),
        ("4539#5787#6362#1486#", ["4539", "5787", "private", "private"], "4539#5787#••••#••••#"),
        ("4539 5787 6362 1486", ["4539", "5787", "private", "private"], "45395787" + "•" * 8),
        ("2 45395787 63621486", ["2", "45395787", "private"], "245395787" + "•" * 8),
        ("453957876362 1486", ["private", "private"], "453" + "•" * 13),
        ("3782 822463 10005", ["3782", "private", "private"], "3782822" + "•" * 8),
        ("453957 8763621486", ["453957", "private"], "45395787" + "•" * 8),
        (
            f"{CARD_NUMBER}# 123# 1#_4711#",
            ["private", "private", "1", "4711"],
            "453" + "•" * 13 + "#•••#1#4711#",
        ),
        ("4155550123#_90210#", ["4155550123", "90210"], "4155550123#90210#"),
        ("011442079460958#", ["011442079460958"], "011442079460958#"),
        ("4539_5787_6362", ["4539", "5787", "6362"], "453957876362"),
    ],
)
@use_virtual_time
async def test_card_number_is_private_and_other_numbers_are_public(keys, expected_inputs, expected_keys):
    async with open_keypad_session() as (session, transport):
        key_events = collect_events(session, KeyPressed)
        await press_keys(transport, f"{keys} ")
    assert get_dtmf_inputs(session) == expected_inputs
    assert join_keys(key_events) == expected_keys


@pytest.mark.parametrize("terminator", ["end key", "hang-up", "say", "crash", "private request"])
@use_virtual_time
async def test_incomplete_card_number_is_not_recorded(tmp_path, terminator):
    async def on_enter(session):
        if terminator == "say":
            asyncio.get_running_loop().call_later(2, session.say, "One moment.")

    async def pay_later(ctx: ToolContext) -> str:
        await asyncio.sleep(2)
        await ctx.keypad("Card?", wait=1, or_fail="No card.")
        return "Paid."

    journal = MemoryJournal()
    options = {"llm": KeywordLLM({"Pay": build_tool_call("pay_later")}), "trace": Trace(tmp_path, audio=True)}
    agent = Agent(tools=[pay_later], on_enter=on_enter)
    async with open_session(agent, journal=journal, **options) as (session, transport):
        all_events = collect_events(session, object)
        if terminator == "private request":
            session.send_text("Pay.")
            await asyncio.sleep(0.7)
        await press_keys(transport, CARD_NUMBER[:10])
        if terminator == "crash":
            inject_crash(session, "TurnDetector", DtmfInputUpdated)
        if terminator != "hang-up":
            await press_keys(transport, f"{CARD_NUMBER[10:]}# ")
    messages = [trace_line.message for trace_line in read_trace(session.trace_path).lines]
    recorded_text = repr((journal.rows, all_events, options["llm"].requests, messages))
    assert "keys, withheld" in recorded_text
    assert "keypad: 4539" not in recorded_text
    traced_keys = "".join(message["key"] for message in messages if message["type"] == "KeyPressed")
    assert traced_keys.strip("•#") == "453"
    frames = [base64.b64decode(message["pcm"]) for message in messages if message["type"] == "CallerAudio"]
    assert not any(b"".join(frames[1:]))


@use_virtual_time
async def test_card_number_at_a_public_prompt_reaches_only_the_tool():
    async with open_keypad_session() as (session, transport):
        key_events = collect_events(session, KeyPressed)
        await run_text_turn(session, "Choose.")
        await press_keys(transport, f"{CARD_NUMBER}#")
    assert session.keys == CARD_NUMBER
    assert join_keys(key_events) == "453" + "•" * 13 + "#"


@use_virtual_time
async def test_menu_keys_are_not_deferred():
    async with open_keypad_session() as (session, transport):
        key_events = collect_events(session, KeyPressed)
        captions = collect_events(session, events.CallerWords)
        for key_count, key in enumerate("*411", 1):
            await transport.send_dtmf(key)
            assert join_keys(key_events) == "*411"[:key_count]
            assert captions[-1].text == f"(keypad: {'*411'[:key_count]})"
