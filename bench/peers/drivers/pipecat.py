# mypy: disable-error-code="import-not-found", allow-subclassing-any
"""Runs Pipecat's standard voice pipeline with its default or its fastest known settings."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle
from time import perf_counter_ns

from loguru import logger
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import FunctionCallParams
from pipecat.turns.user_start import VADUserTurnStartStrategy
from pipecat.turns.user_stop import EagerUserTurnStopStrategy, TurnAnalyzerUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from bench.peers.drivers import pipecat_fakes
from bench.peers.harness.providers import INSTRUCTIONS, OPENERS, render_audio_chunks
from bench.peers.harness.script import LOOKUP_TOOL, WRITE_TOOL, ScriptedTool
from bench.peers.harness.session import HarnessSession, RuntimeDriver, SessionControls
from bench.peers.harness.transport import AGENT_SAMPLE_RATE

_TOOL_DESCRIPTIONS = {LOOKUP_TOOL: "Look something up.", WRITE_TOOL: "Make or change a booking."}
_TUNED_WORKER_OPTIONS = {"enable_rtvi": False, "enable_turn_tracking": False, "idle_timeout_secs": None}
# The size of an output chunk, in units of 10 ms. The tuned size uses the least CPU.
_DEFAULT_CHUNK_10MS = 4
_TUNED_CHUNK_10MS = 10


def _build_default_turn_params(harness: HarnessSession) -> LLMUserAggregatorParams:
    stop_strategy = TurnAnalyzerUserTurnStopStrategy(turn_analyzer=pipecat_fakes.ScriptedSmartTurn(harness))
    return LLMUserAggregatorParams(
        vad_analyzer=pipecat_fakes.VAD(), user_turn_strategies=UserTurnStrategies(stop=[stop_strategy])
    )


def _build_tuned_turn_params() -> LLMUserAggregatorParams:
    return LLMUserAggregatorParams(
        user_turn_strategies=UserTurnStrategies(
            start=[VADUserTurnStartStrategy()], stop=[EagerUserTurnStopStrategy()]
        ),
    )


def _create_tuned_vad() -> FrameProcessor:
    """Return a VAD stage that precedes the STT, so that user audio can skip the later stages."""
    analyzer = pipecat_fakes.InlineVAD(params=VADParams(start_secs=0.06, stop_secs=0.06))
    return VADProcessor(vad_analyzer=analyzer, enable_direct_mode=True)


def _create_context() -> LLMContext:
    parameters = {"request": {"type": "string"}}
    schemas = [
        FunctionSchema(tool.name, description, parameters, ["request"])
        for tool, description in _TOOL_DESCRIPTIONS.items()
    ]
    return LLMContext([{"role": "system", "content": INSTRUCTIONS}], tools=ToolsSchema(schemas))


async def _run_tool(harness: HarnessSession, tool: ScriptedTool, params: FunctionCallParams) -> None:
    await params.result_callback(await harness.run_tool(tool))


def _add_openers(user_aggregator: FrameProcessor, output: pipecat_fakes.Output) -> None:
    openers = cycle(OPENERS)

    async def play_opener(*_: object) -> None:
        for pcm in render_audio_chunks(next(openers)):
            await output.queue_frame(frames.OutputAudioRawFrame(pcm, AGENT_SAMPLE_RATE, num_channels=1))

    user_aggregator.add_event_handler("on_user_turn_stopped", play_opener)


class _Controls:
    def __init__(self, user_aggregator: FrameProcessor) -> None:
        self._user_aggregator = user_aggregator

    async def send_text(self, text: str) -> None:
        frame = frames.LLMMessagesAppendFrame([{"role": "user", "content": text}], run_llm=True)
        await self._user_aggregator.queue_frame(frame)

    async def interrupt(self) -> None:
        await self._user_aggregator.broadcast_interruption()


class _HopStage(FrameProcessor):
    def __init__(self, *, is_direct_mode: bool) -> None:
        super().__init__(enable_direct_mode=is_direct_mode)
        self.started = asyncio.Event()
        self.arrival_times_ns = asyncio.Queue[int]()

    async def process_frame(self, frame: frames.Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TextFrame):
            self.arrival_times_ns.put_nowait(perf_counter_ns())
        else:
            await self.push_frame(frame, direction)
            self.started.set()


class Driver(RuntimeDriver):
    """Runs a pipeline per script, with the fastest known settings if `is_tuned` is true."""

    def __init__(self, *, is_tuned: bool = False) -> None:
        self._is_tuned = is_tuned
        logger.remove()  # Pipecat's default level is DEBUG, which is not a production setting.
        logger.add(sys.stderr, level="ERROR")
        if is_tuned:
            gc.freeze()

    @asynccontextmanager
    async def open_session(self, harness: HarnessSession) -> AsyncIterator[SessionControls]:
        is_tuned = self._is_tuned
        audio_input = pipecat_fakes.Input(harness)
        stt = pipecat_fakes.STT(harness, is_tuned=is_tuned)
        llm = pipecat_fakes.LLM(harness)
        audio_output = pipecat_fakes.Output(harness, _TUNED_CHUNK_10MS if is_tuned else _DEFAULT_CHUNK_10MS)
        for tool in _TOOL_DESCRIPTIONS:
            handler = partial(_run_tool, harness, tool)
            llm.register_function(tool.name, handler, cancel_on_interruption=not is_tuned)
        turn_params = _build_tuned_turn_params() if is_tuned else _build_default_turn_params(harness)
        aggregators = LLMContextAggregatorPair(_create_context(), user_params=turn_params)
        if is_tuned and harness.script.uses_openers:
            _add_openers(aggregators.user(), audio_output)
        input_stages = [audio_input, _create_tuned_vad(), stt] if is_tuned else [audio_input, stt]
        tts = pipecat_fakes.TTS(harness)
        stages = [*input_stages, aggregators.user(), llm, tts, audio_output, aggregators.assistant()]
        async with self._run_pipeline(stages):
            await audio_output.ready.wait()
            tasks = [
                asyncio.create_task(audio_input.forward_audio()),
                asyncio.create_task(stt.forward_transcripts()),
            ]
            try:
                yield _Controls(aggregators.user())
            finally:
                for task in tasks:
                    task.cancel()

    async def measure_hops_ns(self, hop_count: int) -> list[int]:
        sender = _HopStage(is_direct_mode=self._is_tuned)
        receiver = _HopStage(is_direct_mode=self._is_tuned)
        latencies_ns = []
        async with self._run_pipeline([sender, receiver]):
            await receiver.started.wait()
            for _ in range(hop_count):
                await asyncio.sleep(0)  # Lets the observers finish the previous frame before timing starts.
                sent_at_ns = perf_counter_ns()
                await sender.push_frame(frames.TextFrame("hop"))
                latencies_ns.append(await receiver.arrival_times_ns.get() - sent_at_ns)
        return latencies_ns

    @asynccontextmanager
    async def _run_pipeline(self, stages: list[FrameProcessor]) -> AsyncIterator[None]:
        worker = PipelineWorker(Pipeline(stages), **(_TUNED_WORKER_OPTIONS if self._is_tuned else {}))
        runner = WorkerRunner(handle_sigint=False)
        await runner.add_workers(worker)
        runner_task = asyncio.create_task(runner.run())
        try:
            yield
        finally:
            await worker.cancel()
            await runner_task
