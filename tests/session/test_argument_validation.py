"""Errors for invalid arguments of `Agent`, `tool`, `Settings` and `Session`."""

import pytest

from cueline import Agent, ChatMessage, Session, Settings, ToolCall, tool
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeTTS
from tests.support.manual_session import WorkToolLLM


async def do_nothing() -> None:
    pass


@pytest.mark.parametrize(
    ("construct", "expected_pattern"),
    [
        (lambda: Agent(tools=[do_nothing, do_nothing]), "'do_nothing' is taken"),
        (lambda: Agent(tools=["book"]), "must be a function"),
        (lambda: tool(lambda: None), "pass name="),
        (lambda: tool(do_nothing, readonly=True), "no option 'readonly'"),
        (lambda: tool(do_nothing, read_only=True, repeatable=True), "choose one"),
        (lambda: tool(do_nothing, timeout=0), "positive"),
        (lambda: tool(lambda: None, name="x", cancellable=True), "async def"),
        (lambda: Settings(write_wait_ms=0.7), "write_wait_ms must be a whole number"),
        (lambda: Settings(language="es"), "must be a Language"),
        (lambda: Session(Agent(), None, stt=EnergyVAD(), llm="gpt", tts=FakeTTS()), "llm must be an object"),
    ],
)
def test_invalid_argument_raises_a_descriptive_error(construct, expected_pattern):
    with pytest.raises((TypeError, ValueError), match=expected_pattern):
        construct()


@pytest.mark.parametrize(
    ("history", "expected_pattern"),
    [
        ([{"role": "caller", "content": "Hi"}], r"history\[0\].*role"),
        ([{"role": "tool", "content": "x", "tool_call_id": "a"}], "no such call"),
        (
            [ChatMessage("assistant", calls=(ToolCall("x", id="a"),)), ChatMessage("user", "Hi")],
            "without its output",
        ),
    ],
)
def test_malformed_history_is_rejected(history, expected_pattern):
    with pytest.raises(ValueError, match=expected_pattern):
        Session(
            Agent(), None, stt=EnergyVAD(), llm=WorkToolLLM(), tts=FakeTTS(), vad=EnergyVAD(), history=history
        )
