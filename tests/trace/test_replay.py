"""Sessions with each feature replay with no difference."""

import asyncio
import os

import pytest

from cueline import (
    Agent,
    HangUp,
    KeyPressed,
    Settings,
    Speech,
    ToolContext,
    Transcript,
    Transfer,
    tool,
)
from cueline.messages.agent import AgentChanged, OnEnterCompleted
from cueline.messages.tools import ToolResultRecovered
from cueline.simulator import run_virtual, simulate
from cueline.simulator.fakes import CommandLLM, FakeTTS, wait_until
from cueline.simulator.fuzzer.generator import generate_scenario
from cueline.simulator.observer import Observer
from cueline.trace import read_trace
from cueline.trace.replay import replay
from tests.support.clinic import Clinic, MemoryJournal
from tests.support.manual_session import open_session, run_text_turn
from tests.support.paths import SCENARIO_DIRECTORY

SEED_COUNT = int(os.environ.get("REPLAY_SEEDS", "60"))
NON_DECISION_SOURCES = ("outside", "reading", "session")


def assert_replays(path):
    result = replay(path)
    assert result.difference is None, path
    assert not result.is_cut_short, path
    if not result.crashes:
        decisions = [line for line in read_trace(path).lines if line.source not in NON_DECISION_SOURCES]
        assert result.decisions == len(decisions)


async def ask_address(ctx: ToolContext) -> str:
    return await ctx.run(Agent(greeting="Where?"))


async def ask_pin(ctx: ToolContext) -> int:
    return len(await ctx.keypad("Your PIN?", digits=2))


async def play_chime(ctx: ToolContext) -> None:
    await ctx.say("Ding.", audio=Speech(b"\1\0" * 8000, 8000))


async def request_reply(session):
    session.reply("Be brief.")


async def prepare_context(session, text):
    return "Some context."


def raise_value_error(text):
    raise ValueError(text)


def do_nothing(*_):
    pass


def create_dtmf_step(digits):
    def send_digits(_, transport):
        for digit in digits:
            transport.send_input(KeyPressed(digit))

    return send_digits


HANG_UP_TOOL = tool(lambda: HangUp("Goodbye."), name="bye", repeatable=True)
TRANSFER_TOOL = tool(lambda: Transfer("+15550100", "One moment."), name="human", repeatable=True)
DESK_AGENT = Agent(
    name="desk", greeting="Desk.", on_enter=request_reply, settings=Settings(openers=("Well.",))
)

# Each value is an agent, the steps of the session, and a substring that its trace must contain.
FEATURES = {
    "handoff": (Agent(handoffs=[DESK_AGENT]), ["transfer_to_desk", "Hello?"], f'"{AgentChanged.__name__}"'),
    "handoff by the application": (
        Agent(),
        [lambda session, _: session.hand_off(DESK_AGENT), "Hello?"],
        f'"{OnEnterCompleted.__name__}"',
    ),
    "update": (Agent(), [lambda session, _: session.update(instructions="Be kind."), "Hello?"], "Be kind."),
    "sub-dialogue": (Agent(tools=[ask_address]), ["ask_address", "finish"], '"output":"Elm Street"'),
    "confirm": (
        Agent(tools=[tool(Clinic().book, confirm="Book {day}?")]),
        ["book", "Yes."],
        "Booked Tuesday",
    ),
    "keypad": (Agent(), [create_dtmf_step("12#")], "keypad: 12"),
    "keypad in a tool": (Agent(tools=[ask_pin]), ["ask_pin", create_dtmf_step("12")], '"output":"2"'),
    "hang-up": (Agent(tools=[HANG_UP_TOOL]), ["bye"], '"heard":"Goodbye."'),
    "uninterruptible hang-up": (
        Agent(),
        [lambda session, _: session.hang_up("Bye.", interruptible=False)],
        '"heard":"Bye."',
    ),
    "transfer": (Agent(tools=[TRANSFER_TOOL]), ["human"], '"transferred"'),
    "idle": (
        Agent(settings=Settings(idle_prompt_ms=500, idle_hang_up_ms=500)),
        [do_nothing] * 3,
        '"reason":"idle"',
    ),
    "shape": (Agent(greeting="Hello.", shape=str.upper), ["Hello?"], "GO ON."),
    "failing shape": (Agent(shape=raise_value_error), ["Hello?"], "shape: ValueError"),
    "prepare": (Agent(prepare=prepare_context), ["Hello?"], "Some context."),
    "prerecorded audio": (Agent(tools=[play_chime]), ["play_chime"], '"heard":"Ding."'),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_session_with_feature_replays(feature, tmp_path):
    async def run_session():
        async with open_session(agent, llm=CommandLLM(finish={"value": "Elm Street"}), trace=tmp_path) as (
            session,
            transport,
        ):
            transport.transfer = lambda _: asyncio.sleep(1)
            for step in steps:
                if isinstance(step, str):
                    session.send_text(step)
                else:
                    step(session, transport)
                await asyncio.sleep(5)
        return session.trace_path

    agent, steps, expected_substring = FEATURES[feature]
    path = run_virtual(run_session())
    assert expected_substring in path.read_text()
    assert_replays(path)


def test_replay_calls_no_provider_or_tool(tmp_path):
    class FakeTurnModel:
        async def finished(self, text, audio):
            turn_model_texts.append(text)
            return 1

    async def run_session():
        async with open_session(
            clinic.agent, llm=llm, tts=tts, turn_model=FakeTurnModel(), trace=tmp_path
        ) as (session, transport):
            await transport.send_speech(400, Transcript("book Tuesday", final=True))
            await asyncio.sleep(10)
        return session.trace_path

    clinic = Clinic()
    llm = CommandLLM()
    tts = FakeTTS()
    turn_model_texts = []
    path = run_virtual(run_session())
    call_logs = (clinic.idempotency_keys, llm.requests, tts.texts, turn_model_texts)
    assert all(call_logs)
    for call_log in call_logs:
        call_log.clear()
    assert_replays(path)
    assert not any(call_logs)


def test_resumed_session_replays_without_journal(tmp_path):
    async def run_session():
        clinic = Clinic()
        options = {"journal": MemoryJournal(), "call_id": "c1", "trace": tmp_path}
        async with open_session(clinic.agent, llm=CommandLLM(), **options) as (old_session, _):
            old_session.send_text("book")
            await wait_until(lambda: clinic.idempotency_keys)
            async with open_session(clinic.agent, llm=CommandLLM(), **options) as (new_session, _):
                await asyncio.sleep(5)
                await run_text_turn(new_session, "book")
        return old_session.trace_path, new_session.trace_path

    old_trace, new_trace = run_virtual(run_session())
    assert ToolResultRecovered.__name__ in new_trace.read_text()
    assert_replays(old_trace)
    assert_replays(new_trace)


@pytest.fixture
def simulate_with_trace(tmp_path, monkeypatch):
    """A function that simulates a scenario, and returns the path of its trace."""

    def run_scenario(scenario):
        for previous_trace in tmp_path.iterdir():
            previous_trace.unlink()
        simulate(scenario)
        return next(tmp_path.iterdir())

    create_session = Observer.create_session
    monkeypatch.setattr(
        Observer,
        create_session.__name__,
        lambda *args, **options: create_session(*args, **options | {"trace": tmp_path}),
    )
    return run_scenario


def test_stored_scenarios_replay(simulate_with_trace):
    scenarios = sorted(SCENARIO_DIRECTORY.glob("*.toml"))
    assert scenarios
    for scenario in scenarios:
        assert_replays(simulate_with_trace(scenario))


@pytest.mark.timeout(60 + SEED_COUNT)
def test_fuzzed_scenarios_replay(simulate_with_trace):
    for seed in range(SEED_COUNT):
        assert_replays(simulate_with_trace(generate_scenario(seed)))
