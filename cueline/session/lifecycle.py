"""Connects the components of one session, and shuts them down in order."""

import asyncio
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cueline.actors.dependencies import ActorDependencies
from cueline.actors.protocols import SupportsPlayoutPosition, SupportsSupersession, Transport
from cueline.events import ActorEvent, Event
from cueline.journal.writer import JournalWriter
from cueline.messages.base import Message
from cueline.messages.journal import AgentUpdated, PrivateInputRequested
from cueline.messages.session import (
    Closed,
    CloseReason,
    ErrorOccurred,
    ToolCallsDrained,
    TransportDisconnected,
)
from cueline.redaction import SecretStore
from cueline.runtime.actor import Actor
from cueline.runtime.clock import Clock
from cueline.runtime.dispatcher import Crash, Dispatcher
from cueline.runtime.log import log_failure
from cueline.runtime.tasks import TaskSet
from cueline.session.agent_host import SessionAgentHost
from cueline.session.agent_registry import AgentRegistry
from cueline.session.audio_input import AudioInput
from cueline.session.callbacks import CallbackRunner
from cueline.session.dtmf import DtmfCollector
from cueline.session.end_call import EndCallRunner
from cueline.session.metrics import LatencyTracker
from cueline.session.providers import SessionProviders
from cueline.session.supervisor import Supervisor
from cueline.session.tool_input import InputBroker
from cueline.session.tool_runner import ToolServices, ToolTaskRunner
from cueline.trace.format import SESSION_SOURCE, CallerAudio, Crashed
from cueline.trace.instrumentation import instrument_dependencies
from cueline.trace.recorder import TraceRecorder

_TASK_CANCEL_TIMEOUT_MS = 500
_MIN_FLUSH_TIMEOUT_MS = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionDependencies:
    """What a `Session` has created by the time that it starts its runtime."""

    transport: Transport
    providers: SessionProviders
    registry: AgentRegistry
    secrets: SecretStore
    journal_writer: JournalWriter
    recorder: TraceRecorder | None
    callbacks: CallbackRunner
    emit_event: Callable[[Event], None]
    instrument: Callable[[Actor[Any]], None] | None
    is_resumed: bool


class _TransportAudioSink:
    def __init__(self, transport: Transport) -> None:
        self.play = transport.play
        self.clear = transport.clear
        self.unplayed_ms = (
            transport.unplayed_ms if isinstance(transport, SupportsPlayoutPosition) else lambda: 0.0
        )


class SessionRuntime:
    """The running half of a `Session`. It must be created on the session's event loop."""

    def __init__(self, dependencies: SessionDependencies) -> None:
        self._dependencies = dependencies
        recorder = dependencies.recorder
        journal_writer = dependencies.journal_writer
        self.clock = Clock(asyncio.get_running_loop())
        dispatcher = Dispatcher(
            self.clock, self._handle_actor_crash, recorder.record_message if recorder else None
        )
        self.dispatcher = dispatcher
        self.tasks = TaskSet(self.clock.loop, self._handle_task_crash)
        """The tasks that survive a crash of the actors."""
        self.registry = dependencies.registry
        self.close_task: asyncio.Task[None] | None = None
        self.agent_host = SessionAgentHost(
            self.registry,
            dispatcher,
            self.tasks,
            run_on_enter_hook=dependencies.callbacks.run_on_enter_hook,
            stored_updates=[entry for entry in journal_writer.entries if isinstance(entry, AgentUpdated)],
            is_resumed=dependencies.is_resumed,
        )
        is_private_default = PrivateInputRequested() in journal_writer.entries
        self.dtmf = DtmfCollector(dispatcher, self.registry, is_private_default=is_private_default)
        self._input_broker = InputBroker(dispatcher, self.registry, self.dtmf)
        self.end_call = EndCallRunner(
            dispatcher, self.tasks, dependencies.transport, dependencies.secrets, self.close
        )
        audio_input = self._create_audio_input()
        # The journal listens before the application, so that the history is current for each event.
        journal_writer.start_recording(dispatcher, self.tasks, lambda: self.close("superseded"))
        self._supervisor = self._create_supervisor(audio_input)
        dispatcher.add_listener(ActorEvent, dependencies.emit_event)
        dispatcher.add_listener(
            TransportDisconnected, lambda _: self.close(_get_disconnect_reason(dependencies.transport))
        )
        dispatcher.add_listener(ToolCallsDrained, lambda _: self._supervisor.drained.set())
        LatencyTracker(dispatcher, self._report_event)
        input_loops = (audio_input.read_transport, audio_input.read_transcripts, audio_input.fill_gaps)
        self._input_tasks = [self.tasks.spawn(input_loop()) for input_loop in input_loops]

    def start(self) -> None:
        """Start the actors, which activate the first agent."""
        self.tasks.spawn(self.registry.active.tts.prefetch_phrases())
        self._supervisor.start()

    def call_on_loop(self, action: Callable[[], object]) -> None:
        """Run `action` as an outside event. It may be called from any thread."""
        self.dispatcher.post_event(operator.call, action)

    def close(self, reason: CloseReason) -> None:
        """Begin the shutdown, unless it has begun. `close_task` completes it."""
        if self.close_task is not None:
            return
        deadline_ms = self.clock.now() + self.registry.settings.close_ms
        self.close_task = self.clock.loop.create_task(self._shut_down(reason, deadline_ms))
        for task in self._input_tasks:
            task.cancel()
        self._supervisor.close(deadline_ms)
        self._input_broker.close()
        self.dtmf.close()

    def _create_audio_input(self) -> AudioInput:
        providers = self._dependencies.providers
        recorder = self._dependencies.recorder
        audio_input = AudioInput(
            self._dependencies.transport,
            providers.vad,
            providers.stt,
            providers.turn_model,
            self.dispatcher.send,
            self.clock.now,
            self.dtmf.handle_key,
        )
        if recorder and recorder.has_audio:
            audio_input.on_audio = self._record_audio
        return audio_input

    def _create_supervisor(self, audio_input: AudioInput) -> Supervisor:
        dependencies = self._dependencies
        services = ToolServices(
            dispatcher=self.dispatcher,
            secrets=dependencies.secrets,
            registry=self.registry,
            agent_host=self.agent_host,
            input_broker=self._input_broker,
            session=dependencies.callbacks.session,
        )
        tool_runner = ToolTaskRunner(services, self.tasks, dependencies.callbacks.invoke_tool)
        actor_dependencies = ActorDependencies(
            audio_sink=_TransportAudioSink(dependencies.transport),
            models=self.registry,
            tool_runner=tool_runner,
            agent_host=self.agent_host,
            predict_end_of_turn=audio_input.predict_end_of_turn
            if dependencies.providers.turn_model
            else None,
        )
        if recorder := dependencies.recorder:
            actor_dependencies = instrument_dependencies(
                actor_dependencies,
                lambda source, message: recorder.record_message(self.dispatcher.time_ms, source, message),
            )
            recorder.start(lambda error_message: self._report_event(ErrorOccurred("trace", error_message)))
        return Supervisor(
            self.dispatcher,
            actor_dependencies,
            audio_input=audio_input,
            registry=self.registry,
            agent_host=self.agent_host,
            tool_runner=tool_runner,
            journal_writer=dependencies.journal_writer,
            on_restart_limit=lambda: self.close("error"),
            instrument=dependencies.instrument,
        )

    async def _shut_down(self, reason: CloseReason, deadline_ms: int) -> None:
        try:
            await self._supervisor.drained.wait()  # the ToolExecutor enforces `deadline_ms`
        finally:
            self.dispatcher.stop()
        reason = self.end_call.finish() or reason
        flush_timeout_ms = max(deadline_ms - self.clock.now(), _MIN_FLUSH_TIMEOUT_MS)
        if error_message := await self._dependencies.journal_writer.close(flush_timeout_ms / 1000):
            self._report_event(ErrorOccurred("journal", error_message))
        self.tasks.cancel()
        await asyncio.gather(
            self.tasks.cancel_and_wait(_TASK_CANCEL_TIMEOUT_MS),
            self.dispatcher.tasks.cancel_and_wait(_TASK_CANCEL_TIMEOUT_MS),
        )
        closed = Closed(reason)
        self._record_in_trace(closed)
        if recorder := self._dependencies.recorder:
            await recorder.close(_MIN_FLUSH_TIMEOUT_MS / 1000)
        self._dependencies.emit_event(closed)

    def _handle_actor_crash(self, crash: Crash) -> list[Message]:
        self._record_in_trace(Crashed(crash.component_name, repr(crash.error)))
        return list(self._supervisor.recover(crash))

    def _handle_task_crash(self, task_name: str, error: BaseException) -> None:
        """The session cannot continue without its transport or its VAD."""
        log_failure(f"{task_name} crashed", error)
        self._report_event(ErrorOccurred("runtime", f"{task_name}: {error!r}"))
        self.close("error")

    def _record_audio(self, pcm: bytes) -> None:
        self._record_in_trace(CallerAudio(bytes(len(pcm) if self.dtmf.may_redact_next_key else pcm)))

    def _report_event(self, event: Event) -> None:
        self._record_in_trace(event)
        self._dependencies.emit_event(event)

    def _record_in_trace(self, message: Message) -> None:
        if recorder := self._dependencies.recorder:
            recorder.record_message(self.clock.now(), SESSION_SOURCE, message)


def _get_disconnect_reason(transport: Transport) -> CloseReason:
    is_superseded = isinstance(transport, SupportsSupersession) and transport.is_superseded
    return "superseded" if is_superseded else "hang-up"
