"""The harness state of one session, and the functions that run sessions on a runtime."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Protocol

from bench.peers.harness.providers import TOOL_RESULT, HarnessLLM, HarnessSTT, HarnessTTS
from bench.peers.harness.script import FRAME_SECONDS, Latencies, Script, ScriptedTool, Utterance
from bench.peers.harness.transport import FrameClock, Microphone, Speaker

_FRAME_CLOCK_COUNT = 10  # Their phases are spread over one frame, like the packets of real sessions.
_START_DELAY_SECONDS = 0.1


class SessionControls(Protocol):
    """The application-side operations that a benchmark performs on an open session."""

    async def send_text(self, text: str) -> None:
        """Send `text` as a user turn."""

    async def interrupt(self) -> None:
        """Interrupt the agent through the runtime's API."""


class HarnessSession:
    """The microphone, the speaker and the providers of one session."""

    controls: SessionControls
    frame_clock: FrameClock

    def __init__(self, script: Script) -> None:
        self._get_loop_time = asyncio.get_running_loop().time
        self._hung_up = asyncio.Event()
        self.script = script
        self.start_loop_time = math.inf
        """The event loop's time at which the script's time is 0."""
        self.microphone = Microphone(script.timeline)
        self.speaker = Speaker(self.get_time_seconds)
        self.stt = HarnessSTT(script.timeline)
        self.llm = HarnessLLM(script.timeline, self._get_latencies)
        self.tts = HarnessTTS(self._get_latencies)
        self.cancelled_tool_count = 0

    def get_time_seconds(self) -> float:
        """Return the current script time."""
        return self._get_loop_time() - self.start_loop_time

    @property
    def current_utterance(self) -> Utterance:
        """The utterance that started last, or the first one if none has started."""
        now_seconds = self.get_time_seconds()
        for timed_utterance in reversed(self.script.timeline):
            if timed_utterance.start_seconds <= now_seconds:
                return timed_utterance.utterance
        return self.script.timeline[0].utterance

    async def run_tool(self, tool: ScriptedTool) -> str:
        """Return the tool's result after its duration or at the hang-up. Count earlier cancellations."""
        try:
            await asyncio.wait_for(self._hung_up.wait(), tool.duration_seconds)
        except TimeoutError:
            pass
        except asyncio.CancelledError:
            if not self._hung_up.is_set():
                self.cancelled_tool_count += 1
            raise
        return TOOL_RESULT

    async def sleep_until(self, script_seconds: float) -> None:
        """Sleep until the script time is `script_seconds`."""
        await asyncio.sleep(script_seconds - self.get_time_seconds())

    def hang_up(self) -> None:
        """Make running tools return, so that they do not delay closing the session."""
        self._hung_up.set()

    def _get_latencies(self) -> Latencies:
        return self.current_utterance.latencies


class RuntimeDriver(Protocol):
    """Connects one runtime to the harness."""

    def open_session(self, harness: HarnessSession) -> AbstractAsyncContextManager[SessionControls]:
        """Run a session on `harness` while the context is open."""

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        """Time each hop from one stage's send, including message creation, to the next stage's handler."""


async def start_sessions(
    driver: RuntimeDriver, scripts: Sequence[Script], stack: AsyncExitStack
) -> list[HarnessSession]:
    """Open one session per script on `stack`, then start all scripts, so that no setup delays a turn."""
    sessions = [HarnessSession(script) for script in scripts]
    for session in sessions:
        session.controls = await stack.enter_async_context(driver.open_session(session))
    await asyncio.sleep(_START_DELAY_SECONDS)
    loop_time = asyncio.get_running_loop().time()
    for phase in range(min(_FRAME_CLOCK_COUNT, len(sessions))):
        phase_sessions = sessions[phase::_FRAME_CLOCK_COUNT]
        start_loop_time = loop_time + FRAME_SECONDS * phase / _FRAME_CLOCK_COUNT
        frame_clock = FrameClock([session.microphone for session in phase_sessions], start_loop_time)
        stack.callback(frame_clock.stop)
        for session in phase_sessions:
            session.start_loop_time = start_loop_time
            session.frame_clock = frame_clock
            stack.callback(session.hang_up)
    return sessions


async def run_scripts(
    driver: RuntimeDriver, scripts: Sequence[Script], concurrency: int
) -> list[HarnessSession]:
    """Run `scripts` to completion in batches of `concurrency`, and return their closed sessions."""
    closed_sessions: list[HarnessSession] = []
    for first_index in range(0, len(scripts), concurrency):
        async with AsyncExitStack() as stack:
            sessions = await start_sessions(driver, scripts[first_index : first_index + concurrency], stack)
            for session in sessions:
                await session.sleep_until(session.script.duration_seconds)
        closed_sessions += sessions
    return closed_sessions
