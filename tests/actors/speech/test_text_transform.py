"""The `shape` hook, which transforms text before synthesis."""

import re

import pytest

from cueline import Agent
from cueline.events import ErrorOccurred
from cueline.simulator.fakes import FakeTTS, KeywordLLM
from tests.support.manual_session import collect_events, open_session, run_text_turn, use_virtual_time


def redact_card_number(text):
    return re.sub(r"\d[\d ,]{8,}(\d{4})", r"ending in \1", text)


@use_virtual_time
async def test_tts_and_history_get_transformed_text_regardless_of_deltas():
    tts = FakeTTS()
    llm = KeywordLLM({"": ["Well now, your card is 4111, ", "1111, 1111,", " 1234. Anything else?"]})
    async with open_session(Agent(shape=redact_card_number), llm=llm, tts=tts) as (session, transport):
        await run_text_turn(session)
    expected_text = "Well now, your card is ending in 1234. Anything else?"
    assert transport.played_text == session.history[-1].content == expected_text
    assert not any("4111" in text for text in tts.texts)


@use_virtual_time
async def test_interrupted_greeting_stores_only_played_transformed_text():
    agent = Agent(greeting="Dr. Ng is in today until five.", shape=lambda text: text.replace("Dr.", "Doctor"))
    async with open_session(agent) as (session, transport):
        await transport.wait_for_word("until")
        session.interrupt()
        await session.wait_idle()
    assert transport.played_text == session.history[0].content == "Doctor Ng is in today"


@use_virtual_time
async def test_builtin_phrase_is_cached_after_transformation():
    tts = FakeTTS()
    async with open_session(Agent(shape=str.upper), tts=tts) as (session, _):
        await run_text_turn(session)
    assert Agent().settings.language.filler.upper() in tts.texts


@use_virtual_time
async def test_untransformed_text_is_not_spoken_if_hook_raises():
    def transform_text(text):
        if "4111" in text:
            raise ValueError(text)
        return text

    llm = KeywordLLM({"": "Sure. It is 4111. Fine?"})
    async with open_session(Agent(shape=transform_text), llm=llm) as (session, transport):
        errors = collect_events(session, ErrorOccurred)
        await run_text_turn(session)
    assert transport.played_text == f"Sure. {Agent().settings.language.trouble}"
    assert errors == [ErrorOccurred("hook", "shape: ValueError")]


def test_async_hook_is_rejected():
    async def transform_text(text): ...

    with pytest.raises(TypeError, match="plain function"):
        Agent(shape=transform_text)
