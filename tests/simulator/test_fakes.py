"""The parts of the shared fakes whose failure would not make the tests that use them fail."""

import asyncio

import pytest

from cueline import Agent
from cueline.simulator.fakes import FakeLLM, FakeTransport, FakeTTS, wait_until
from tests.support.manual_session import open_session, use_virtual_time


@use_virtual_time
async def test_wait_until_returns_first_truthy_result():
    values = []
    asyncio.get_running_loop().call_later(5, values.append, "ready")
    assert await wait_until(lambda: values) == ["ready"]


@use_virtual_time
async def test_wait_until_raises_after_timeout():
    loop = asyncio.get_running_loop()
    start_time = loop.time()
    with pytest.raises(TimeoutError):
        await wait_until(lambda: False, timeout_seconds=2)
    assert loop.time() - start_time == pytest.approx(2)


@pytest.mark.parametrize("should_record", [True, False])
@use_virtual_time
async def test_fakes_store_activity_only_if_recording_is_enabled(should_record):
    transport = FakeTransport(record_playout=should_record)
    llm = FakeLLM("We open at nine.", record_requests=should_record)
    tts = FakeTTS(record_texts=should_record)
    async with open_session(Agent(), transport, llm=llm, tts=tts) as (session, _):
        await transport.send_utterance("When do you open?")
        await session.wait_idle()
    assert session.history[-1].content == "We open at nine."
    assert transport.played_text == ("We open at nine." if should_record else "")
    assert bool(llm.requests) == should_record
    assert bool(tts.texts) == should_record
