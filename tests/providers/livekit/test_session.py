import asyncio
import subprocess
import sys

import pytest
from livekit.agents import RunContext, function_tool

from cueline import Agent, Session
from cueline.events import ErrorOccurred
from cueline.providers.energy import EnergyVAD
from cueline.session.providers import normalize_providers
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME, FakeTransport, wait_until
from tests.providers.livekit.fake_vad import FakeVADPlugin
from tests.providers.livekit.fake_vendors import API_KEY, FakeVendors, build_tool_delta, run_with_vendors


class SingleUtteranceTransport(FakeTransport):
    """Sends one utterance at the start of the session, and then silence in real time."""

    async def listen(self):
        yield SPEECH_FRAME * 20 + SILENT_FRAME * 10
        while True:
            await asyncio.sleep(FRAME_MS / 1000)
            yield SILENT_FRAME


@function_tool
async def book(context: RunContext[list], day: str) -> str:
    """Book a visit."""
    context.userdata.append(day)
    return "Reference 7."


def build_booking_reply(body):
    has_tool_result = any(message["role"] == "tool" for message in body["messages"])
    return ["You are ", "booked."] if has_tool_result else [build_tool_delta("book", {"day": "Tuesday"})]


@pytest.mark.parametrize(
    ("create_stt", "create_tts", "create_vad"),
    [
        (FakeVendors.create_deepgram_stt, FakeVendors.create_cartesia_tts, FakeVADPlugin),
        (FakeVendors.create_openai_stt, FakeVendors.create_openai_tts, EnergyVAD),
    ],
)
def test_session_on_plugins_runs_tool_once_and_leaks_no_tasks(create_stt, create_tts, create_vad):
    async def run_test(vendors):
        vendors.replies = build_booking_reply
        vendors.utterances.append("Please book Tuesday.")
        transport = SingleUtteranceTransport()
        bookings = []
        providers = {
            "stt": create_stt(vendors),
            "llm": vendors.create_openai_llm(),
            "tts": create_tts(vendors),
            "vad": create_vad(),
        }
        async with Session(Agent(tools=[book]), transport, userdata=bookings, **providers) as session:
            await wait_until(lambda: "booked" in transport.played_text)
            await session.wait_idle()
        assert bookings == ["Tuesday"]
        assert transport.played_text.endswith("You are booked.")
        assert [(message.role, message.content) for message in session.history] == [
            ("user", "Please book Tuesday."),
            ("assistant", ""),
            ("tool", "Reference 7."),
            ("assistant", "You are booked."),
        ]
        assert not [event async for event in session.events() if isinstance(event, ErrorOccurred)]
        await wait_until(lambda: not vendors.open_stream_counts["listen"] and not get_session_tasks())

    run_with_vendors(run_test)


def get_session_tasks():
    """Return the other tasks, except the fake server's and the one that owns the loop's HTTP session."""
    return [
        task
        for task in asyncio.all_tasks() - {asyncio.current_task()}
        if "aiohttp" not in task.get_coro().cr_code.co_filename and task.get_name() != "cueline:plugin-http"
    ]


def test_rejected_api_key_is_redacted_and_fallback_tts_speaks_error_phrase(log):
    async def run_test(vendors):
        vendors.error_statuses = {"chat": 401, "speak": 401}
        vendors.utterances.append("Hello there.")
        transport = SingleUtteranceTransport()
        tts_plugins = [vendors.create_openai_tts(), vendors.create_cartesia_tts()]
        providers = {
            "stt": vendors.create_deepgram_stt(),
            "llm": vendors.create_openai_llm(),
            "tts": tts_plugins,
            "vad": EnergyVAD(),
        }
        async with Session(Agent(), transport, **providers) as session:
            await wait_until(
                lambda: session.agent.settings.language.trouble.split()[0] in transport.played_text
            )
        return [event async for event in session.events() if isinstance(event, ErrorOccurred)]

    (error,) = run_with_vendors(run_test)
    assert error.source == "llm"
    assert "401" in error.message
    assert any("***" in record for record in log)
    assert API_KEY not in error.message + "".join(log)


def test_plugin_is_wrapped_once_and_only_for_its_own_role():
    async def run_test(vendors):
        providers = normalize_providers("llm", vendors.create_openai_llm())
        assert normalize_providers("llm", providers) == providers
        with pytest.raises(TypeError, match=r"stt takes a LiveKit STT.*cartesia"):
            normalize_providers("stt", vendors.create_cartesia_tts())

    run_with_vendors(run_test)


def test_livekit_is_not_imported_without_a_livekit_object():
    program = """
import sys, cueline
from cueline.providers.energy import EnergyVAD
class Model: open = generate = synthesize = print
def book(day: str): ...
cueline.Session(cueline.Agent(tools=[book]), None, stt=Model(), llm=Model(), tts=Model(), vad=EnergyVAD())
print([name for name in sys.modules if name.startswith(("livekit", "pydantic"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
