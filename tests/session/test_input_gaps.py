"""A transport whose frames stop in the middle of speech."""

import asyncio

import pytest

from cueline import Agent
from cueline.messages.audio import Transcript
from cueline.messages.turns import UserSpeechStopped
from cueline.providers.energy import EnergyVAD
from cueline.session.audio_input import AudioInput
from cueline.simulator.fakes import SILENT_FRAME, SPEECH_FRAME, FakeTransport, KeywordLLM, build_tool_call
from tests.support.clinic import inject_crash
from tests.support.manual_session import open_session, use_virtual_time


async def send_frames(transport, frame, frame_count):
    for _ in range(frame_count):
        await asyncio.sleep(0.02)
        transport.send_input(frame)


@pytest.mark.parametrize("frame_count", range(10, 19))
@use_virtual_time
async def test_mute_is_detected_within_the_documented_bounds(frame_count):
    def record_stop(message):
        if isinstance(message, UserSpeechStopped):
            stop_times_ms.append(transport.now())

    stop_times_ms = []
    transport = FakeTransport()
    audio_input = AudioInput(transport, EnergyVAD(), transport.stt, None, record_stop, transport.now, print)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(audio_input.read_transport())
        gap_task = tasks.create_task(audio_input.fill_gaps())
        await send_frames(transport, SPEECH_FRAME, frame_count)
        last_frame_ms = transport.now()
        await asyncio.sleep(1)
        gap_task.cancel()
        transport.disconnect()
    [stop_ms] = stop_times_ms
    assert 300 <= stop_ms - last_frame_ms <= 450


@pytest.mark.parametrize(
    ("is_continuous", "has_crash", "correction", "expected_during_gap", "expected_writes"),
    [
        (False, False, None, ["order"], ["order"]),
        (True, False, None, [], ["order"]),
        (True, True, None, [], ["order"]),
        (True, False, "No, only the second item.", [], ["item"]),
    ],
)
@use_virtual_time
async def test_write_waits_for_a_continuous_transport_to_resume(
    is_continuous, has_crash, correction, expected_during_gap, expected_writes
):
    async def cancel_order() -> None:
        writes.append("order")

    async def cancel_item() -> None:
        writes.append("item")

    writes = []
    transport = FakeTransport()
    transport.is_continuous = is_continuous
    llm = KeywordLLM({"second": build_tool_call("cancel_item"), "my order": build_tool_call("cancel_order")})
    async with open_session(Agent(tools=[cancel_order, cancel_item]), transport, llm=llm) as (session, _):
        await send_frames(transport, SPEECH_FRAME, 45)
        await asyncio.sleep(0.6)
        if has_crash:
            inject_crash(session, "TurnDetector", Transcript)
        transport.stt.send_transcript(Transcript("Cancel my order.", final=True))
        await asyncio.sleep(30)
        assert writes == expected_during_gap
        if correction:
            await transport.send_utterance(correction)
        await send_frames(transport, SILENT_FRAME, 250)
    assert writes == expected_writes
